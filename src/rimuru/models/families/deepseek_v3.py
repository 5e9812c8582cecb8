"""DeepSeek-V3: latent attention, and after the dense first layers, experts in groups beside a shared one."""

from rimuru.blocks.attention import NO_ROPE
from rimuru.blocks.draft_head import DraftHead
from rimuru.blocks.latent_attention import LatentAttentionBlock
from rimuru.models import positions, wiring
from rimuru.models.config_values import MAX_HEAD_SIZE, MAX_HEADS, ConfigValues
from rimuru.models.families import glm4_moe
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "max_position_embeddings": 4096,
    "intermediate_size": 18_432,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
# The releases' own code reads these keys, and transformers takes these values for granted.
FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "attention_bias": False}
_LATENT_EPS = 1e-6  # whatever rms_norm_eps says, as in transformers
_MAX_RANK, _MAX_QUERY_RANK, _MAX_TAIL = 512, 8192, 64  # that the kernels' tiles hold


def wire(config: ConfigValues) -> ModelSpec:
    config.require(FIXED)
    mixer = attention(config)
    layers = [(mixer, mlp) for mlp in glm4_moe.feed_forwards(config)]
    return wiring.decoder(
        config, layers, draft_layers=glm4_moe.draft_layers(config), draft_head=DraftHead(layers[-1])
    )


def attention(config: ConfigValues, rotates: bool = True, eps: float = _LATENT_EPS) -> LatentAttentionBlock:
    key_size = config.count("qk_nope_head_dim", MAX_HEAD_SIZE)
    tail = config.count("qk_rope_head_dim", _MAX_TAIL * rotates, least=2 * rotates)
    if tail % 2:
        raise config.invalid("qk_rope_head_dim", "even")
    return LatentAttentionBlock(
        heads=config.count("num_attention_heads", MAX_HEADS),
        query_rank=config.count("q_lora_rank", _MAX_QUERY_RANK) if config.is_set("q_lora_rank") else None,
        rank=config.count("kv_lora_rank", _MAX_RANK),
        key_size=key_size,
        value_size=config.count("v_head_dim", MAX_HEAD_SIZE),
        scale=(key_size + tail) ** -0.5 * (positions.score_factor(config) if rotates else 1),
        rope=positions.read_rope(config, tail, "whole") if rotates else NO_ROPE,
        interleaved=rotates and config.switch("rope_interleave"),
        norm_eps=eps,
    )
