"""A tiny DeepSeek-V4 as its releases store it, and as llama.cpp's converter does."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.quantised import Fp8, Mixed, Nvfp4, QuarkMxfp4, save_quantised

FAMILY = "deepseek_v4"
_QUANTISED = r"experts\.|attn\.(indexer\.)?w(q_a|q_b|kv|o_a|o_b)\."
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_DENSE = Fp8((128, 128), scale_type=torch.float8_e8m0fnu)
_RELEASES = {
    "mxfp4": (_FP8, QuarkMxfp4()),
    "fp8": (_FP8 | {"expert_dtype": "fp8"}, Fp8((128, 128))),
    "nvfp4": (_FP8 | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}, Nvfp4()),
}


def save_release(folder, experts="mxfp4", **options):
    """Returns transformers' model of the dequantised weights."""
    settings, layout = _RELEASES[experts]
    layouts = Mixed(settings, {r"\.experts\.": layout, "": _DENSE})
    oracle, tensors = save_quantised(FAMILY, folder, layouts, _QUANTISED, **options), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        name = name.replace("attn.norm", "attn.kv_norm").replace("weight_scale_inv", "scale")
        if experts == "mxfp4" and tensor.dtype == torch.uint8:
            tensor = tensor.view(torch.float8_e8m0fnu if "scale" in name else torch.int8)
            name = name.replace("weight_scale", "scale")
        tensors[name] = tensor.clone()
    drafts = {f"mtp.{layer}.attn.wkv.scale": torch.ones(1) for layer in range(3)}  # as in -0731
    save_file(tensors | drafts, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    ratios = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    yarn = config.pop("rope_parameters")["compress"]
    config["compress_ratios"] = [ratios.get(kind, 0) for kind in config.pop("layer_types")] + [0] * 3
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    config["rope_scaling"] = {
        key: yarn[key] for key in ("type", "factor", "original_max_position_embeddings")
    }
    del config["partial_rotary_factor"]
    (folder / "config.json").write_text(json.dumps(config))
    return oracle


_GGUF_NAMES = {
    r"^model\.(layers)?": lambda found: "blk" * bool(found[1]),
    "^embed_tokens": "token_embd",
    "^lm_head": "output",
    "^norm": "output_norm",
    r"hc_head\.hc_(\w+)": r"output_hc_\1.weight",
    r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2.weight",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn.*indexer\.q_b_proj": "indexer.attn_q_b",
    r"self_attn.*weights_proj": "indexer.proj",
    r"self_attn.*indexer\.": "indexer_compressor_",
    r"self_attn\.compressor\.": "attn_compressor_",
    r"(?<=compressor_)kv_norm": "norm",
    "position_bias": "ape.weight",
    r"self_attn\.kv_norm": "attn_kv_a_norm",
    r"self_attn\.o_": "attn_output_",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"self_attn\.": "attn_",
    r"mlp\.shared_experts\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps.weight",
    r"mlp\.gate\.weight": "ffn_gate_inp.weight",
    r"mlp\.gate\.tid2eid": "ffn_gate_tid2eid.weight",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"_proj\.": ".",
}


def as_gguf(folder, model):
    """Of what `save_tiny` has saved and returned, with the releases' ratios."""
    from tests.support.gguf_files import Draft, vocabulary_of

    config, tensors = json.loads((folder / "config.json").read_text()), {}
    for name, values in model.state_dict().items():
        for pattern, own in _GGUF_NAMES.items():
            name = re.sub(pattern, own, name)
        values = values.numpy().astype(np.float32 if values.is_floating_point() else np.int32)
        tensors[name] = values
        if "gate_up" in name:
            halves = map(np.ascontiguousarray, np.split(tensors.pop(name), 2, axis=1))
            tensors |= dict(
                zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)
            )
    keys = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.sliding_window": "sliding_window",
        "attention.output_group_count": "o_groups",
        "attention.output_lora_rank": "o_lora_rank",
        "attention.compress_rope_freq_base": "compress_rope_theta",
        "attention.indexer.head_count": "index_n_heads",
        "attention.indexer.key_length": "index_head_dim",
        "attention.indexer.top_k": "index_topk",
        "rope.freq_base": "rope_theta",
        "rope.dimension_count": "qk_rope_head_dim",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_count": "n_shared_experts",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
        "hyper_connection.count": "hc_mult",
        "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
        "hyper_connection.epsilon": "hc_eps",
    }
    rates, yarn = config["compress_rates"], config["rope_parameters"]["compress"]
    settings = {key: config[name] for key, name in keys.items()} | {
        "attention.compress_ratios": [rates.get(kind, 0) for kind in config["layer_types"]] + [0],
        "hash_layer_count": config["mlp_layer_types"].count("hash_moe"),
        "expert_gating_func": 4,
        "swiglu_clamp_exp": [config["swiglu_limit"]] * config["num_hidden_layers"],
        "swiglu_clamp_shexp": [config["swiglu_limit"]] * config["num_hidden_layers"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(yarn["factor"]),
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
    }
    metadata = {f"deepseek4.{key}": value for key, value in settings.items()}
    metadata |= vocabulary_of((folder / "tokenizer.json").read_text(), "joyai-llm")
    return Draft({"general.architecture": "deepseek4"} | metadata, tensors)
