"""The models that a plan can suggest, and the formats in which each can be served."""

from dataclasses import replace
from typing import Any, NamedTuple

from rimuru.checkpoint.standin.specs import CONFIGS, FITTED, FLASH_NEXT, V4_FLASH, with_released_tower
from rimuru.models.registry import read_spec
from rimuru.models.spec import ModelSpec
from rimuru.quant.codecs import GGML_FORMATS, ROUNDINGS
from rimuru.quant.formats import PLAIN, ExpertFormats

_ROUNDINGS = ("int8", "int4")  # fp8 is as large as int8
# The types that llama.cpp's recipes give most experts: for gate and up, and the wider of those for down.
_GGUF_TAGS = {
    "Q6_K": ("Q6_K", "Q6_K"),
    "Q4_K_M": ("Q4_K", "Q6_K"),
    "Q3_K_M": ("Q3_K", "Q4_K"),
    "Q2_K": ("Q2_K", "Q3_K"),
}

_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
_QWEN3, _QWEN3_5_122B = CONFIGS[FITTED], CONFIGS["qwen3.5-122b-a10b"]
_GRANITE = {"intermediate_size": 512, "max_position_embeddings": 131_072, "tie_word_embeddings": True}

# By their names on the hub, smallest first. A config has the dimensions that differ from its family's.
KNOWN_CONFIGS: dict[str, dict[str, Any]] = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": {
        **_GRANITE,
        "model_type": "granitemoe",
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
    "ibm-granite/granite-4.0-h-tiny": {
        **_GRANITE,
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "hidden_size": 1536,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_d_state": 128,
        "mamba_n_heads": 48,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
    },
    "openai/gpt-oss-20b": CONFIGS["gpt-oss-20b"],
    "google/gemma-4-26B-A4B-it": CONFIGS["gemma-4-26b-a4b"] | {"tie_word_embeddings": True},
    "Qwen/Qwen3-30B-A3B": _QWEN3,
    "zai-org/GLM-4.7-Flash": CONFIGS["glm-4.7-flash"],
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": CONFIGS["nemotron-3-nano-30b-a3b"],
    "Qwen/Qwen3.5-35B-A3B": CONFIGS["qwen3.5-35b-a3b"],
    "Qwen/Qwen3-Next-80B-A3B-Instruct": {"model_type": "qwen3_next", "max_position_embeddings": 262_144},
    "zai-org/GLM-4.5-Air": {"model_type": "glm4_moe", "attention_bias": True, "head_dim": 128},
    "openai/gpt-oss-120b": CONFIGS["gpt-oss-120b"],
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": CONFIGS["nemotron-3-super-120b-a12b"],
    "Qwen/Qwen3.5-122B-A10B": _QWEN3_5_122B,
    "Qwen/Qwen3.8-Flash-Next": FLASH_NEXT,
    "MiniMaxAI/MiniMax-M2.7": CONFIGS["minimax-m2.7"] | {"quantization_config": _FP8},
    "Qwen/Qwen3-235B-A22B": {
        **_QWEN3,
        "hidden_size": 4096,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "moe_intermediate_size": 1536,
    },
    "deepseek-ai/DeepSeek-V4-Flash": V4_FLASH,
    "zai-org/GLM-5.3-Flash": CONFIGS["glm-5.3-flash"] | {"quantization_config": _FP8},
    "Qwen/Qwen3.5-397B-A17B": {
        **_QWEN3_5_122B,
        "hidden_size": 4096,
        "num_hidden_layers": 60,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    },
    "deepseek-ai/DeepSeek-V3": CONFIGS["deepseek-v3"] | {"quantization_config": _FP8},
}
# The maker's own quantised releases, by what follows the name. Each stands in the place of one rounding.
_RELEASES: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "Qwen/Qwen3-30B-A3B": {"int8": ("-FP8", _FP8), "int4": ("-GPTQ-Int4", _GPTQ)},
    "Qwen/Qwen3.5-122B-A10B": {"int8": ("-FP8", _FP8)},
}


class Edition(NamedTuple):
    """A model in one format."""

    model: str
    quantization: str | None  # for that flag
    spec: ModelSpec  # as served
    stored: ModelSpec  # as downloaded


def known_editions(model: str) -> list[Edition]:
    """The most exact first."""
    config = KNOWN_CONFIGS[model] | {"dtype": "bfloat16"}
    spec = with_released_tower(read_spec(config))
    editions = [Edition(model, None, spec, spec)]
    for rounded in () if spec.quant_method else _rounded(model, spec):
        suffix, scheme = _RELEASES.get(model, {}).get(rounded.quantization or "", ("", None))
        release = with_released_tower(read_spec(config | {"quantization_config": scheme}))
        editions.append(Edition(model + suffix, None, release, release) if scheme else rounded)
    return editions


def smaller_editions(model: str, stored: ModelSpec, served: ModelSpec) -> list[Edition]:
    """Of any model, with smaller experts than `served` has. The most exact first."""
    known = (known_editions(name) for name in KNOWN_CONFIGS if model.lower().startswith(name.lower()))
    editions = next((each for each in known if model.lower() in [one.model.lower() for one in each]), None)
    if stored.quant_method == "gguf":
        editions = _gguf_editions(stored)
    elif editions is None and stored.total_experts:
        plain = replace(stored.with_expert_format(PLAIN), dense_format=PLAIN)
        plain = replace(plain, piece_formats={}, embedding_format=PLAIN)
        is_quantised = any(formats.quantised for formats in stored.expert_formats)
        editions = _rounded("ITS-UNQUANTISED-RELEASE" if is_quantised else model, plain)
    # Two formats of one width differ only by their scales.
    return [each for each in editions or () if expert_bytes(each.spec) < 0.9 * expert_bytes(served)]


def expert_bytes(spec: ModelSpec) -> int:
    return spec.num_experts * sum(page.nbytes for page in spec.page_layouts(spec.dtype))


def _gguf_editions(spec: ModelSpec) -> list[Edition]:
    """Dense matrices are left as they are. Rows that K-quants do not divide are stored in larger types."""
    editions = []
    for tag, names in _GGUF_TAGS.items():
        formats = ExpertFormats(*(GGML_FORMATS[name] for name in names))
        if not any(columns % formats.down.column_unit for columns in (spec.expert_hidden, spec.expert_width)):
            smaller = spec.with_expert_formats([formats] * len(spec.expert_layers))
            editions.append(Edition(f"ITS-GGUF-RELEASE:{tag}", None, smaller, smaller))
    return editions


def _rounded(model: str, plain: ModelSpec) -> list[Edition]:
    columns = (plain.expert_hidden, plain.expert_width)
    return [
        Edition(model, name, plain.with_expert_format(ROUNDINGS[name](columns)), plain) for name in _ROUNDINGS
    ]
