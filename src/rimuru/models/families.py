"""The model families: how each one's config.json becomes a `ModelSpec`, and what it calls its tensors."""

import logging
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rimuru.config import DTYPE_BYTES
from rimuru.errors import StartupError
from rimuru.models import positions, recurrence, tensor_names
from rimuru.models.config_values import (
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    ConfigValues,
    text_config,
)
from rimuru.models.schemes import read_scheme
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import Activation

logger = logging.getLogger(__name__)

_MAX_EXPERTS = 2048
_MAX_VOCAB = 1 << 24


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # transformers' values for the keys that a config leaves out
    fields: Callable[[ConfigValues], dict[str, Any]]  # the `ModelSpec` fields in which families differ
    layouts: tuple[tensor_names.ExpertNames, ...]
    shared: tensor_names.MlpNames = tensor_names.QWEN_SHARED
    rope: Callable[[ConfigValues, int], dict[str, Any]] = positions.whole_rope  # given the head size
    window: Callable[[ConfigValues], bool] | None = None  # whether a layer sees `sliding_window` tokens only
    norms_add_one: bool = False  # a norm's gain is 1 + w, except in a recurrent layer
    grouped_by_key_head: bool = False  # the order of the rows in Gated DeltaNet's input projections


def _qwen_fields(config: ConfigValues) -> dict[str, Any]:
    layers = range(config.count("num_hidden_layers", MAX_LAYERS))
    plain = config.get("mlp_only_layers") if config.is_set("mlp_only_layers") else []
    if not isinstance(plain, list) or any(type(index) is not int or index < 0 for index in plain):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    step = config.count("decoder_sparse_step", MAX_LAYERS)
    routed = tuple(index for index in layers if index not in plain and (index + 1) % step == 0)
    if not routed:
        raise StartupError(
            "mlp_only_layers and decoder_sparse_step in config.json leave no layer with experts: "
            "use a Mixture-of-Experts checkpoint"
        )
    # Qwen publishes the first name, and transformers saves Qwen3 with the second.
    experts = "num_local_experts" if config.is_set("num_local_experts") else "num_experts"
    return {
        "expert_layers": routed,
        "num_experts": config.count(experts, _MAX_EXPERTS),
        "expert_width": config.count("moe_intermediate_size", MAX_WIDTH),
        "dense_width": config.count("intermediate_size", MAX_WIDTH) if len(routed) < len(layers) else 0,
        "renormalise": config.switch("norm_topk_prob"),
    }


def _qwen3_fields(config: ConfigValues) -> dict[str, Any]:
    return _qwen_fields(config) | _attention_biases(config) | {"qk_norm": True}


def _qwen2_fields(config: ConfigValues) -> dict[str, Any]:
    return _qwen_fields(config) | {
        "qkv_bias": config.switch("qkv_bias"),
        "shared_width": config.count("shared_expert_intermediate_size", MAX_WIDTH),
    }


def _qwen3_next_fields(config: ConfigValues) -> dict[str, Any]:
    return _qwen3_fields(config) | {
        "attention_gate": True,
        "recurrent": recurrence.gated_delta(config),
        "shared_width": config.count("shared_expert_intermediate_size", MAX_WIDTH),
    }


def _qwen3_5_fields(config: ConfigValues) -> dict[str, Any]:
    if config.get("attn_output_gate") is False:
        raise config.invalid("attn_output_gate", "true, as in every model of this family")
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}
    return _qwen3_next_fields(config.under(fixed))


def _qwen2_window(config: ConfigValues) -> bool:
    if not config.switch("use_sliding_window"):
        return False
    if isinstance(kinds := config.get("layer_types"), list):
        return "sliding_attention" in kinds
    return config.count("max_window_layers", MAX_LAYERS, least=0) > 0


def _mixtral_fields(config: ConfigValues) -> dict[str, Any]:
    return {
        "expert_layers": tuple(range(config.count("num_hidden_layers", MAX_LAYERS))),
        "num_experts": config.count("num_local_experts", _MAX_EXPERTS),
        "expert_width": config.count("intermediate_size", MAX_WIDTH),
        "renormalise": True,
    }


def _granite_fields(config: ConfigValues) -> dict[str, Any]:
    # Granite takes the softmax of the top logits, which equals Mixtral's renormalised softmax of all.
    return {
        **_mixtral_fields(config),
        **_attention_biases(config),
        "attention_scale": config.scale("attention_multiplier"),
        "embedding_scale": config.scale("embedding_multiplier"),
        "residual_scale": config.scale("residual_multiplier"),
        "logit_scale": 1 / config.scale("logits_scaling"),
    }


def _granite_hybrid_fields(config: ConfigValues) -> dict[str, Any]:
    if config.get("num_local_experts") == 0:
        raise StartupError(
            "num_local_experts in config.json is 0, so this Granite is a dense model: "
            "use a Mixture-of-Experts checkpoint, such as granite-4.0-h-tiny"
        )
    return _granite_fields(config) | {
        "recurrent": recurrence.mamba2(config),
        "shared_width": config.count("shared_intermediate_size", MAX_WIDTH),
        "shared_gated": False,
    }


def _granite_hybrid_rope(config: ConfigValues, head_size: int) -> dict[str, Any]:
    if (kind := config.get("position_embedding_type")) not in ("rope", "nope", None):
        raise config.invalid("position_embedding_type", "'rope' or 'nope'")
    return (positions.whole_rope if kind == "rope" else positions.no_rope)(config, head_size)


def _gpt_oss_fields(config: ConfigValues) -> dict[str, Any]:
    return {
        **_mixtral_fields(config),
        **_attention_biases(config),
        "sinks": True,
        "window": positions.sliding_layers(config),
        "router_bias": True,
        "expert_bias": True,
        "activation": Activation("gpt_oss", config.scale("swiglu_limit")),
    }


def _attention_biases(config: ConfigValues) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), config.switch("attention_bias"))


_DEFAULTS = {
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": positions.DEFAULT_THETA,
    "tie_word_embeddings": False,
    "attention_bias": False,
}
_QWEN_DEFAULTS = _DEFAULTS | {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32_768,
    "decoder_sparse_step": 1,
    "norm_topk_prob": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_MIXTRAL_DEFAULTS = _DEFAULTS | {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_GRANITE_DEFAULTS = _MIXTRAL_DEFAULTS | {
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_QWEN_NEXT_DEFAULTS = _QWEN_DEFAULTS | {
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "intermediate_size": 5632,
    "shared_expert_intermediate_size": 512,
}

FAMILIES = {
    "qwen3_moe": Family(
        defaults={
            **_QWEN_DEFAULTS,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "intermediate_size": 6144,
        },
        fields=_qwen3_fields,
        window=lambda config: config.switch("use_sliding_window"),
        layouts=tensor_names.QWEN_EXPERTS,
    ),
    "qwen2_moe": Family(
        defaults={
            **_QWEN_DEFAULTS,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "qkv_bias": True,
            "max_window_layers": 28,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "intermediate_size": 5632,
            "shared_expert_intermediate_size": 5632,
        },
        fields=_qwen2_fields,
        window=_qwen2_window,
        layouts=tensor_names.QWEN_EXPERTS,
    ),
    "mixtral": Family(
        defaults={
            **_MIXTRAL_DEFAULTS,
            "num_key_value_heads": 8,
            "intermediate_size": 14_336,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1_000_000.0,
        },
        fields=_mixtral_fields,
        window=lambda config: True,
        layouts=tensor_names.MIXTRAL_EXPERTS,
    ),
    "granitemoe": Family(_GRANITE_DEFAULTS, _granite_fields, tensor_names.GRANITE_EXPERTS),
    "qwen3_5_moe": Family(
        defaults={
            **_QWEN_NEXT_DEFAULTS,
            "vocab_size": 248_320,
            "num_hidden_layers": 40,
            "num_experts": 256,
            "num_experts_per_tok": 8,
        },
        fields=_qwen3_5_fields,
        layouts=tensor_names.QWEN_EXPERTS,
        rope=positions.partial_rope,
        norms_add_one=True,
    ),
    "qwen3_next": Family(
        defaults=_QWEN_NEXT_DEFAULTS,
        fields=_qwen3_next_fields,
        layouts=tensor_names.QWEN_EXPERTS,
        rope=positions.partial_rope,
        norms_add_one=True,
        grouped_by_key_head=True,
    ),
    "granitemoehybrid": Family(
        defaults={
            **_GRANITE_DEFAULTS,
            "shared_intermediate_size": 1024,
            "mamba_n_heads": 128,
            "mamba_n_groups": 1,
            "mamba_d_state": 256,
            "mamba_d_head": "auto",
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_conv_bias": True,
            "mamba_proj_bias": False,
        },
        fields=_granite_hybrid_fields,
        layouts=tensor_names.GRANITE_EXPERTS,
        shared=tensor_names.GRANITE_SHARED,
        rope=_granite_hybrid_rope,
    ),
    "gpt_oss": Family(
        defaults={
            **_DEFAULTS,
            "vocab_size": 201_088,
            "hidden_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "attention_bias": True,
            "sliding_window": 128,
            "max_position_embeddings": 131_072,
            "rope_theta": 150_000.0,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "intermediate_size": 2880,
            "swiglu_limit": 7.0,
        },
        fields=_gpt_oss_fields,
        layouts=tensor_names.GPT_OSS_EXPERTS,
        rope=positions.gpt_oss_rope,
    ),
}


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """`config` is a parsed config.json. Raises `StartupError` for a model that cannot be served exactly."""
    config = text_config(config)
    name = ConfigValues(config).get("model_type")
    if name == "qwen3_5_moe_text":  # the language model, saved without the vision tower
        name = "qwen3_5_moe"
    if not isinstance(name, str) or name not in FAMILIES:
        cause = (
            "config.json has no model_type"
            if name is None
            else f"the architecture {reprlib.repr(name)} (model_type in config.json) is not supported"
        )
        raise StartupError(f"{cause}: use a checkpoint of one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    values = ConfigValues(config, family.defaults)
    scheme = read_scheme(values)
    if values.get("hidden_act") not in ("silu", "swish"):
        raise values.invalid("hidden_act", "'silu', the only activation supported")
    fields = _attention_fields(values) | family.fields(values)
    fields |= family.rope(values, fields["head_size"])
    if family.window and family.window(values):
        fields["max_positions"] = positions.within_window(values, fields["max_positions"])
    if scheme is not None:
        fields |= {"quant_method": scheme.method, "expert_format": scheme.format}
        fields |= {} if scheme.packing == "mxfp4" else {"dense_format": scheme.format}
    return ModelSpec(
        family=name,
        dtype=_dtype(values),
        vocab_size=values.count("vocab_size", _MAX_VOCAB),
        tied_head=values.switch("tie_word_embeddings"),
        hidden_size=values.count("hidden_size", MAX_WIDTH),
        num_layers=values.count("num_hidden_layers", MAX_LAYERS),
        norm_eps=values.scale("rms_norm_eps"),
        top_k=values.count("num_experts_per_tok", fields["num_experts"]),
        **fields,
    )


def _dtype(config: ConfigValues) -> str:
    key = "dtype" if config.is_set("dtype") else "torch_dtype"
    if not config.is_set(key):
        logger.info("config.json names no dtype: assuming bfloat16, unless --dtype gives another")
        return "bfloat16"
    if config.get(key) not in tuple(DTYPE_BYTES):
        raise config.invalid(key, f"one of {', '.join(DTYPE_BYTES)}")
    return config.get(key)


def _attention_fields(config: ConfigValues) -> dict[str, Any]:
    heads = config.count("num_attention_heads", MAX_HEADS)
    key = "num_key_value_heads"
    kv_heads = config.divisor(key, heads, "num_attention_heads") if config.is_set(key) else heads
    if config.is_set("head_dim"):
        size, origin = config.count("head_dim", MAX_WIDTH), "head_dim"
    else:
        size, origin = config.count("hidden_size", MAX_WIDTH) // heads, "hidden_size / num_attention_heads"
    if size % 2 or not 2 <= size <= MAX_HEAD_SIZE:
        raise StartupError(
            f"a head size of {size} ({origin} in config.json) is not supported: "
            f"use a checkpoint whose head size is even and at most {MAX_HEAD_SIZE}"
        )
    return {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": size, "attention_scale": size**-0.5}
