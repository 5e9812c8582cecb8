"""The shapes that stand-ins have: those of published models, and tiny ones."""

from dataclasses import replace
from typing import Any

from rimuru.models.registry import read_spec
from rimuru.models.spec import ModelSpec
from rimuru.models.towers import with_tower
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.codecs.blocks import Nvfp4
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp8
from rimuru.quant.formats import PLAIN, ExpertFormats, Format

# Each config has the keys in which the model differs from its family's defaults.
_QWEN3: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "max_position_embeddings": 40_960,
    "head_dim": 128,
    "rope_theta": 1e6,
    "norm_topk_prob": True,
}
_QWEN3_5: dict[str, Any] = {
    "model_type": "qwen3_5_moe",
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
}
FLASH_NEXT: dict[str, Any] = {
    **_QWEN3_5,
    "model_type": "qwen4_exp",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "partial_rotary_factor": 0.25,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_compress_ratio": 4,
    "indexer_budget": 2048,
    "ple_layer_ids": [2],
    "eos_token_id": 248_044,
}
_GPT_OSS: dict[str, Any] = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
_GEMMA4: dict[str, Any] = {
    "model_type": "gemma4",
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "max_position_embeddings": 262_144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,  # the release's are tied, but a stand-in's head differs from its embedding
}
_NEMOTRON: dict[str, Any] = {
    "model_type": "nemotron_h",
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 2,
}
_DEEPSEEK_V3: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "max_position_embeddings": 163_840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
V4_FLASH: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
_TINY = _QWEN3 | {
    "vocab_size": 8192,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}

FITTED = "qwen3-30b-a3b"  # whose routing the recipe was fitted to
CONFIGS: dict[str, dict[str, Any]] = {
    FITTED: _QWEN3,
    "qwen1.5-moe-a2.7b": {"model_type": "qwen2_moe", "rope_theta": 1e6},
    "qwen3.5-35b-a3b": _QWEN3_5,
    "qwen3.5-122b-a10b": {
        **_QWEN3_5,
        "hidden_size": 3072,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "linear_num_value_heads": 64,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    },
    "qwen3.8-flash-next": FLASH_NEXT | {"ngram_vocab_size_base": 3_400_000},  # a table of 16.2 GiB, not 95
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS,
    "gemma-4-26b-a4b": _GEMMA4,
    "minimax-m2.7": {"model_type": "minimax_m2", "max_position_embeddings": 204_800, "rotary_dim": 64},
    "nemotron-3-nano-30b-a3b": {
        **_NEMOTRON,
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "nemotron-3-super-120b-a12b": {
        **_NEMOTRON,
        "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_latent_size": 1024,
        "moe_intermediate_size": 2688,
        "moe_shared_expert_intermediate_size": 5376,
        "routed_scaling_factor": 5.0,
    },
    "glm-4.7-flash": {"model_type": "glm4_moe_lite", "rope_theta": 1e6},
    "deepseek-v3": _DEEPSEEK_V3,
    "glm-5.3-flash": {"model_type": "glm5_next", "index_kpool": 4},
    "deepseek-v4-flash": V4_FLASH,
    "tiny": _TINY,
    "tiny-hybrid": {
        **_TINY,
        "model_type": "qwen3_5_moe",
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "shared_expert_intermediate_size": 64,
    },
}
SPECS = {name: read_spec(config | {"dtype": "bfloat16"}) for name, config in CONFIGS.items()}

_GEMMA_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}
_TINY_TOWER = {
    "vision_config": {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64},
    "vision_start_token_id": 8189,
    "image_token_id": 8190,
    "vision_end_token_id": 8191,
}


def with_released_tower(spec: ModelSpec, config: dict[str, Any] | None = None) -> ModelSpec:
    """That of its family's releases, if they have one. Qwen's is transformers' default."""
    config = {"vision_config": _GEMMA_TOWER if spec.family == "gemma4" else {}} | (config or {})
    config["vision_config"] = config["vision_config"] | {"out_hidden_size": spec.hidden_size}
    return with_tower(spec, config | {"use_bidirectional_attention": "vision"}, {})


SPECS = {
    name: with_released_tower(spec, _TINY_TOWER if name.startswith("tiny") else None)
    for name, spec in SPECS.items()
}


def with_quantised_projections(spec: ModelSpec) -> ModelSpec:
    """All that its config allows to be."""
    projections = {name: weight for name, weight in spec.weights.items() if weight.role == "projection"}
    formats = {name: (spec.dense_format,) * len(weight.pieces) for name, weight in projections.items()}
    return replace(spec, piece_formats=formats)


SPECS["deepseek-v4-flash"] = with_quantised_projections(SPECS["deepseek-v4-flash"])

# INT4 as in Qwen's GPTQ releases, and INT8 as --quantization makes it.
_INT4, _INT8 = Int4(group=128), Int8()
for _name, _experts in (
    (FITTED, _INT8),
    (FITTED, _INT4),
    ("qwen3.5-35b-a3b", _INT4),
    ("qwen3.5-122b-a10b", _INT4),
    ("tiny", _INT4),
):
    CONFIGS[f"{_name}-{_experts.code}"] = CONFIGS[_name]
    SPECS[f"{_name}-{_experts.code}"] = SPECS[_name].with_expert_format(_experts)


def _in_q4_k_m(spec: ModelSpec) -> ModelSpec:
    """llama.cpp's mix for Qwen3: Q6_K for the head, and for down and V in half of the layers."""
    four, six, count = GGML_FORMATS["Q4_K"], GGML_FORMATS["Q6_K"], spec.num_layers
    wider = [
        six if not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2 else four
        for layer in range(count)
    ]
    dense = {"head": (six,)} | {f"layers.{layer}.attention_out": (four,) for layer in range(count)}
    values = {f"layers.{layer}.qkv": (four, four, own) for layer, own in enumerate(wider)}
    spec = spec.with_expert_formats([ExpertFormats(four, own) for own in wider])
    return replace(spec, piece_formats={**dense, **values})


for _name, _config in (FITTED, _QWEN3), ("tiny", _TINY | {"head_dim": 128, "moe_intermediate_size": 256}):
    CONFIGS[f"{_name}-q4_k_m"] = _config
    SPECS[f"{_name}-q4_k_m"] = _in_q4_k_m(read_spec(_config | {"dtype": "bfloat16"}))


def _in_nvfp4(spec: ModelSpec) -> ModelSpec:
    """NVIDIA's mix for Qwen3.6: NVFP4 for all experts and the head, and FP8 for other wide projections."""

    def format_of(name: str) -> Format:
        if name.endswith(("gate.weight", "in_proj_a.weight", "in_proj_b.weight")):
            return PLAIN
        return Nvfp4() if name.startswith(("mlp.", "lm_head.")) else Fp8()

    formats = {
        name: tuple(format_of(piece.name) for piece in weight.pieces)
        for name, weight in spec.weights.items()
        if weight.role == "projection" or name == "head"
    }
    return replace(spec.with_expert_format(Nvfp4()), piece_formats=formats)


for _name, _shapes in ("qwen3.6-35b-a3b-nvfp4", "qwen3.5-35b-a3b"), ("tiny-hybrid-nvfp4", "tiny-hybrid"):
    CONFIGS[_name], SPECS[_name] = CONFIGS[_shapes], _in_nvfp4(SPECS[_shapes])

# These leave all but the routed experts plain, as NVIDIA's Gemma does.
for _name in (
    "gemma-4-26b-a4b",
    "qwen3.8-flash-next",
    "minimax-m2.7",
    "nemotron-3-nano-30b-a3b",
    "nemotron-3-super-120b-a12b",
    "glm-4.7-flash",
    "deepseek-v3",
    "glm-5.3-flash",
):
    CONFIGS[f"{_name}-nvfp4"] = CONFIGS[_name]
    SPECS[f"{_name}-nvfp4"] = SPECS[_name].with_expert_format(Nvfp4())
