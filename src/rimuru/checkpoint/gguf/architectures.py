"""What llama.cpp's converter does to each family: the names that it gives, and the rows that it moves.

To add a family, give it a line in `ARCHITECTURES`, and add any new keys to `KEYS` and modules to `NAMES`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Architecture(NamedTuple):
    family: str
    implied: Mapping[str, Any] = {}  # keys of the config that no file states
    keys: Mapping[str, str] = {}  # beside `KEYS`
    defaults: Mapping[str, Any] = {}  # of the file's keys
    paired: bool = False  # in each head of Q and K, row i of either half lies at 2i or 2i + 1
    tiled: bool = False  # of K key heads with r value heads each, value head kr + j lies at jK + k
    dense_family: str | None = None  # of a file without experts
    pre_tokenizer: str | None = None  # whatever the file says
    names: Mapping[str, str] = {}  # in place of those in `NAMES`


_RENORMALISED = {"norm_topk_prob": True}
_GRANITE_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA_KEYS = {
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
}
_DELTA_KEYS = {
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_num_key_heads": "ssm.group_count",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_FLASH_NEXT_KEYS = _DELTA_KEYS | {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
}
_FLASH_NEXT = _RENORMALISED | {"output_gate_type": "sigmoid", "indexer_kv_heads": 1}
_SIGMOID_KEYS = {
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
}
_LATENT_KEYS = _SIGMOID_KEYS | {
    "kv_lora_rank": "attention.kv_lora_rank",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
_INDEXER_KEYS = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_STREAM_KEYS = {
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
_DEEPSEEK4_KEYS = _SIGMOID_KEYS | {
    "q_lora_rank": "attention.q_lora_rank",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    **_INDEXER_KEYS,
    **_STREAM_KEYS,
    "num_hash_layers": "hash_layer_count",
    "swiglu_limit": "swiglu_clamp_exp",
}
_GLM5_KEYS = _LATENT_KEYS | {
    "linear_num_heads": "attention.head_count",
    "linear_head_dim": "kda.head_dim",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_lower_bound": "kda.gate_lower_bound",
    **_INDEXER_KEYS,
    "index_kpool": "attention.indexer.kpool",
    "index_kpool_always_select_tail": "attention.indexer.kpool_select_tail",
    **_STREAM_KEYS,
}
_GLM5_NAMES = {
    **{f"self_attn.{letter}_conv1d": f"ssm_conv1d_{letter}" for letter in "qkv"},
    **{f"self_attn.{name}_proj": f"ssm_{name}" for name in ("f_a", "f_b", "g_a", "g_b")},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.A_log": "ssm_a",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
    **{
        f"self_attn.indexer.index_kpool_compress_{end}": f"indexer_compressor_{end}.weight"
        for end in ("gate", "ape")
    },
}
_GLM5 = Architecture("glm5_next", keys=_GLM5_KEYS, defaults={"expert_gating_func": 2}, names=_GLM5_NAMES)
_GEMMA4_KEYS = {
    "head_dim": "attention.key_length_swa",
    "sliding_window": "attention.sliding_window",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}
_GEMMA4_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_GPT_OSS = Architecture(
    "gpt_oss",
    keys={"sliding_window": "attention.sliding_window"},
    defaults={"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False},
)
_NEMOTRON_H = Architecture(
    "nemotron_h",
    keys={
        **_SIGMOID_KEYS,
        "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
        "moe_latent_size": "moe_latent_size",
        "mamba_num_heads": "ssm.time_step_rank",
        "n_groups": "ssm.group_count",
        "ssm_state_size": "ssm.state_size",
        "conv_kernel": "ssm.conv_kernel",
    },
    defaults={"expert_gating_func": 2, "expert_shared_count": 1},
    paired=True,
    names={"post_attention_layernorm": "attn_norm"},
)

# By `general.architecture`.
ARCHITECTURES = {
    "qwen3moe": Architecture("qwen3_moe", _RENORMALISED),
    "qwen2moe": Architecture("qwen2_moe"),
    "llama": Architecture("mixtral", paired=True, dense_family="llama"),
    "granitemoe": Architecture("granitemoe", keys=_GRANITE_KEYS, paired=True),
    "qwen35moe": Architecture("qwen3_5_moe", keys=_DELTA_KEYS, tiled=True),
    "qwen3next": Architecture("qwen3_next", _RENORMALISED, _DELTA_KEYS),
    "qwen4exp": Architecture("qwen4_exp", _FLASH_NEXT, _FLASH_NEXT_KEYS, tiled=True),
    "granitehybrid": Architecture("granitemoehybrid", keys=_GRANITE_KEYS | _MAMBA_KEYS, paired=True),
    "gpt-oss": _GPT_OSS,
    "gptoss": _GPT_OSS._replace(pre_tokenizer="gpt-4o"),  # Ollama's
    "glm4moe": Architecture("glm4_moe", keys=_SIGMOID_KEYS, defaults={"expert_gating_func": 2}),
    "deepseek2": Architecture("deepseek_v3", keys=_LATENT_KEYS, defaults={"expert_gating_func": 2}),
    "deepseek4": Architecture("deepseek_v4", keys=_DEEPSEEK4_KEYS, defaults={"expert_gating_func": 4}),
    "glm5-next": _GLM5,
    "glm5next": _GLM5,  # Unsloth's
    "gemma4": Architecture("gemma4", keys=_GEMMA4_KEYS, names=_GEMMA4_NAMES),
    "minimax-m2": Architecture("minimax_m2", defaults={"expert_gating_func": 2}),
    **dict.fromkeys(("nemotron_h_moe", "nemotron_h"), _NEMOTRON_H),
    "qwen3": Architecture("qwen3"),
}

# For each key of a config.json, the file's, which follows the architecture's name.
KEYS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
YARN_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# What llama.cpp takes for keys that are absent.
KEY_DEFAULTS = {
    "rope.freq_base": 10_000.0,
    "rope.freq_base_swa": 10_000.0,
    "rope.scaling.finetuned": True,
    "nextn_predict_layers": 0,
    "expert_count": 0,
    "expert_gating_func": 1,
    "leading_dense_block_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": False,
    "expert_weights_scale": 1.0,
    "embedding_scale": 1.0,
    "residual_scale": 1.0,
    "logit_scale": 1.0,
}


def _mlp(module: str, suffix: str = "") -> dict[str, str]:
    return {f"{module}.{matrix}_proj": f"ffn_{matrix}{suffix}" for matrix in ("gate", "up", "down")}


def _stream_gates(module: str, name: str) -> dict[str, str]:
    parts = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    return {
        f"{module}.{own}": f"{name}_{part}"
        for own, part in (parts | {"block_inject_weight": "inject"}).items()
    }


def _compressor(module: str, name: str) -> dict[str, str]:
    parts = {"kv_proj": "kv", "gate_proj": "gate", "kv_norm": "norm", "position_bias": "ape.weight"}
    return {f"{module}.{own}": f"{name}_compressor_{part}" for own, part in parts.items()}


# For a module or tensor as blocks name it, the file's name. Several names are those of its runs of rows.
NAMES: dict[str, str | tuple[str, ...]] = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q_a", "q_b")},
    **{f"self_attn.{name}_layernorm": f"attn_{name}_norm" for name in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    **{f"self_attn.o_{letter}_proj": f"attn_output_{letter}" for letter in "ab"},
    **_compressor("self_attn.compressor", "attn"),
    **_compressor("self_attn.compressor.indexer", "indexer"),
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "self_attn.sinks": "attn_sinks.weight",
    **_mlp("mlp"),
    **_mlp("mlp.shared_expert", "_shexp"),
    **_mlp("mlp.shared_experts", "_shexp"),
    "shared_mlp.input_linear": ("ffn_gate_shexp", "ffn_up_shexp"),
    "shared_mlp.output_linear": "ffn_down_shexp",
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **dict.fromkeys(("mlp.gate", "mlp.router"), "ffn_gate_inp"),
    **dict.fromkeys(("block_sparse_moe.gate", "block_sparse_moe.router.layer"), "ffn_gate_inp"),
    "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
    **dict.fromkeys(("linear_attn.A_log", "mamba.A_log"), "ssm_a"),
    **dict.fromkeys(("linear_attn.dt_bias", "mamba.dt_bias"), "ssm_dt.bias"),
    **dict.fromkeys(("linear_attn.conv1d", "mamba.conv1d"), "ssm_conv1d"),
    **dict.fromkeys(("linear_attn.norm", "mamba.norm"), "ssm_norm"),
    **dict.fromkeys(("linear_attn.out_proj", "mamba.out_proj"), "ssm_out"),
    "linear_attn.in_proj_qkvz": ("attn_qkv", "attn_qkv", "attn_qkv", "attn_gate"),
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    **_stream_gates("attn_hyper_connection", "hc_attn"),
    **_stream_gates("mlp_hyper_connection", "hc_ffn"),
    **_stream_gates("hyper_connection_mixer", "output_hc"),
    **{
        f"hc_{own}_{part}": f"{name}_{part}.weight"
        for own, name in {"attn": "hc_attn", "ffn": "hc_ffn", "head": "output_hc"}.items()
        for part in ("fn", "base", "scale")
    },
    "self_attn.indexer.index_qk_proj": ("indexer.q_proj", "indexer.k_proj"),
    **{f"self_attn.indexer.{letter}_layernorm": f"indexer.{letter}_norm" for letter in "qk"},
    **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
    **_stream_gates("shared_head.hyper_connection_mixer", "nextn.hc_head"),
    "mamba.in_proj": "ssm_in",
    "mamba.D": "ssm_d",
}
# Names that some architectures, or Ollama, give in place of those.
OTHER_NAMES = {
    "ffn_norm.weight": "post_attention_norm.weight",
    "attn_output.weight": "attn_out.weight",
    "attn_output.bias": "attn_out.bias",
    "attn_sinks.weight": "attn_sinks",
    "ssm_dt.bias": "ssm_dt",
    "ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale",
}
# Older files keep these modules as the checkpoint has them.
UNSPLIT = {"linear_attn.in_proj_qkvz": "ssm_in", "self_attn.kv_b_proj": "attn_kv_b"}
# Tensors in which the converter may stack others.
STACKS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{part}_down_inject": (f"hc_{part}_down", f"hc_{part}_inject") for part in ("attn", "ffn")},
}
