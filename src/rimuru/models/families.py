"""The model families: how each one's config.json becomes a `ModelSpec`, and what it calls its tensors."""

import logging
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rimuru.config import DTYPE_BYTES
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_MAX_LAYERS = 512
_MAX_EXPERTS = 2048
_MAX_HEADS = 1024
_MAX_HEAD_SIZE = 256
_MAX_WIDTH = 1 << 20
_MAX_VOCAB = 1 << 24
_MAX_POSITIONS = (1 << 31) - 1


class ExpertNames(NamedTuple):
    """One way to store a layer's router and experts, by the names that follow `model.layers.N.`.

    Names with `{}` for the expert's index are one matrix an expert, and `gate_up` has two of them.
    Names without are 3-D tensors that stack all the layer's experts, and `gate_up` has one, gate rows first.
    """

    router: str
    gate_up: tuple[str, ...]
    down: str


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # transformers' values for the keys that a config leaves out
    fields: Callable[[ConfigValues], dict[str, Any]]  # the `ModelSpec` fields in which families differ
    window: Callable[[ConfigValues], bool]  # whether any layer attends to `sliding_window` tokens only
    layouts: tuple[ExpertNames, ...]  # the published one first


def _qwen_fields(config: ConfigValues) -> dict[str, Any]:
    layers = range(config.count("num_hidden_layers", _MAX_LAYERS))
    plain = config.get("mlp_only_layers") if config.is_set("mlp_only_layers") else []
    if not isinstance(plain, list) or any(type(index) is not int or index < 0 for index in plain):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    step = config.count("decoder_sparse_step", _MAX_LAYERS)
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
        "expert_width": config.count("moe_intermediate_size", _MAX_WIDTH),
        "dense_width": config.count("intermediate_size", _MAX_WIDTH) if len(routed) < len(layers) else 0,
        "renormalise": config.switch("norm_topk_prob"),
    }


def _qwen3_fields(config: ConfigValues) -> dict[str, Any]:
    return _qwen_fields(config) | _attention_biases(config) | {"qk_norm": True}


def _qwen2_fields(config: ConfigValues) -> dict[str, Any]:
    return _qwen_fields(config) | {
        "qkv_bias": config.switch("qkv_bias"),
        "shared_width": config.count("shared_expert_intermediate_size", _MAX_WIDTH),
    }


def _qwen2_window(config: ConfigValues) -> bool:
    if not config.switch("use_sliding_window"):
        return False
    if isinstance(kinds := config.get("layer_types"), list):
        return "sliding_attention" in kinds
    return config.count("max_window_layers", _MAX_LAYERS, least=0) > 0


def _mixtral_fields(config: ConfigValues) -> dict[str, Any]:
    return {
        "expert_layers": tuple(range(config.count("num_hidden_layers", _MAX_LAYERS))),
        "num_experts": config.count("num_local_experts", _MAX_EXPERTS),
        "expert_width": config.count("intermediate_size", _MAX_WIDTH),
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


def _attention_biases(config: ConfigValues) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "attention_out_bias"), config.switch("attention_bias"))


def _per_expert(block: str, gate: str, up: str, down: str) -> ExpertNames:
    gate, up, down = (f"{block}.experts.{{}}.{name}.weight" for name in (gate, up, down))
    return ExpertNames(f"{block}.gate.weight", (gate, up), down)


def _fused(block: str, router: str) -> ExpertNames:
    return ExpertNames(
        f"{block}.{router}.weight", (f"{block}.experts.gate_up_proj",), f"{block}.experts.down_proj"
    )


_DEFAULTS = {
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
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
_QWEN_LAYOUTS = (_per_expert("mlp", "gate_proj", "up_proj", "down_proj"), _fused("mlp", "gate"))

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
        layouts=_QWEN_LAYOUTS,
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
        layouts=_QWEN_LAYOUTS,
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
        layouts=(_per_expert("block_sparse_moe", "w1", "w3", "w2"), _fused("mlp", "gate")),
    ),
    "granitemoe": Family(
        defaults={
            **_MIXTRAL_DEFAULTS,
            "intermediate_size": 11_008,
            "max_position_embeddings": 2048,
            "attention_multiplier": 1.0,
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
            "logits_scaling": 1.0,
        },
        fields=_granite_fields,
        window=lambda config: False,
        layouts=(
            ExpertNames(
                "block_sparse_moe.router.layer.weight",
                ("block_sparse_moe.input_linear.weight",),
                "block_sparse_moe.output_linear.weight",
            ),
            _fused("block_sparse_moe", "router"),
        ),
    ),
}


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """`config` is a parsed config.json. Raises `StartupError` for a model that cannot be served exactly."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        cause = (
            "config.json has no model_type"
            if name is None
            else f"the architecture {reprlib.repr(name)} (model_type in config.json) is not supported"
        )
        raise StartupError(f"{cause}: use a checkpoint of one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    values = ConfigValues(config, family.defaults)
    _refuse_quantised(values)
    if values.get("hidden_act") not in ("silu", "swish"):
        raise values.invalid("hidden_act", "'silu', the only activation supported")
    fields = _attention_fields(values) | family.fields(values)
    return ModelSpec(
        family=name,
        dtype=_dtype(values),
        vocab_size=values.count("vocab_size", _MAX_VOCAB),
        max_positions=_max_positions(values, family),
        tied_head=values.switch("tie_word_embeddings"),
        hidden_size=values.count("hidden_size", _MAX_WIDTH),
        num_layers=values.count("num_hidden_layers", _MAX_LAYERS),
        norm_eps=values.scale("rms_norm_eps"),
        top_k=values.count("num_experts_per_tok", fields["num_experts"]),
        **fields,
    )


def _refuse_quantised(config: ConfigValues) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if settings := config.mapping(key):
            method = reprlib.repr(settings.get("quant_method", "an unnamed method"))
            raise StartupError(
                f"the checkpoint is quantised with {method} ({key} in config.json), which is not supported: "
                f"use the model's unquantised release, in one of {', '.join(DTYPE_BYTES)}"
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
    heads = config.count("num_attention_heads", _MAX_HEADS)
    kv_heads = config.count("num_key_value_heads", heads) if config.is_set("num_key_value_heads") else heads
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if config.is_set("head_dim"):
        size, origin = config.count("head_dim", _MAX_WIDTH), "head_dim"
    else:
        size, origin = config.count("hidden_size", _MAX_WIDTH) // heads, "hidden_size / num_attention_heads"
    if size % 2 or not 2 <= size <= _MAX_HEAD_SIZE:
        raise StartupError(
            f"a head size of {size} ({origin} in config.json) is not supported: "
            f"use a checkpoint whose head size is even and at most {_MAX_HEAD_SIZE}"
        )
    return {
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_size": size,
        "attention_scale": size**-0.5,
        "rope_theta": _rope_theta(config),
    }


def _rope_theta(config: ConfigValues) -> float:
    key = "rope_scaling" if config.mapping("rope_scaling") else "rope_parameters"
    settings = config.mapping(key)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind != "default":
        raise StartupError(
            f"RoPE scaling of type {reprlib.repr(kind)} ({key} in config.json) is not supported: use a "
            "checkpoint with plain RoPE, or remove the scaling if it was added to lengthen the context"
        )
    if any(isinstance(value, dict) for value in settings.values()):
        raise config.invalid(key, "the same for every layer")
    rope = ConfigValues(
        settings, {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    )
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise rope.invalid("partial_rotary_factor", "1, since RoPE on part of a head is not supported")
    return rope.scale("rope_theta")


def _max_positions(config: ConfigValues, family: Family) -> int:
    positions = config.count("max_position_embeddings", _MAX_POSITIONS, least=2)
    if not (family.window(config) and config.is_set("sliding_window")):
        return positions
    window = config.count("sliding_window", _MAX_POSITIONS, least=2)
    if window < positions:
        logger.warning(
            "The model attends to a sliding window, so its context is limited to that window: "
            "%d tokens instead of %d",
            window,
            positions,
        )
    return min(window, positions)
