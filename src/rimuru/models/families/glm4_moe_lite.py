"""GLM-4.7-Flash: DeepSeek-V3's wiring, at other sizes."""

from rimuru.models.families import deepseek_v3

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154_880,
    "hidden_size": 2048,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 10_240,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}

wire = deepseek_v3.wire
