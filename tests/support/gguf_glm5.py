"""What llama.cpp's converter makes of GLM-5.3-Flash, which the `gguf` package has not heard of yet."""

import re

import torch

KEYS = {
    "kda.head_dim": "linear_head_dim",
    "kda.gate_lower_bound": "linear_lower_bound",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.indexer.kpool": "index_kpool",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
}
_NAMES = {
    r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2.weight",
    r"self_attn\.(?:forget_gate\.)?([fg]_[ab])_proj.weight": r"ssm_\1.weight",
    r"self_attn\.b_proj.weight": "ssm_beta.weight",
    r"self_attn\.o_norm.weight": "ssm_norm.weight",
    r".*dt_bias": "ssm_dt.bias",
    r".*A_log": "ssm_a",
    r".*index_kpool_compress_(\w+)": r"indexer_compressor_\1.weight",
    r".*indexer\.w(k|q_b)\.weight": r"indexer.attn_\1.weight",
    r".*indexer\.(?:weights_)?(.*)": r"indexer.\1",
}


def settings(config):
    own = {key: getattr(config, name) for key, name in KEYS.items()}
    limits = [config.swiglu_limit] * config.num_hidden_layers
    return own | {
        "attention.head_count_kv": [int("linear" not in kind) for kind in config.layer_types],
        "attention.indexer.types": [True] * config.num_hidden_layers,
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def own_tensors(name, values):
    """Under the file's names. Empty for one that DeepSeek-V3 has too."""
    if not (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)):
        return {}
    if "conv1d" in name:
        parts = zip("qkv", values.chunk(3), strict=True)
        return {f"blk.{layer[1]}.ssm_conv1d_{letter}.weight": part[None] for letter, part in parts}
    for pattern, own in _NAMES.items():
        if found := re.fullmatch(pattern, layer[2]):
            return {f"blk.{layer[1]}.{found.expand(own)}": -torch.exp(values) if own == "ssm_a" else values}
    return {}
