"""Reads the keys that transformers' configs share, into blocks and into a spec."""

import logging
from collections.abc import Iterable
from typing import Any

from rimuru.blocks.attention import NO_ROPE, AttentionBlock, RotaryBlock
from rimuru.blocks.block import Block
from rimuru.blocks.caches import PagedCache
from rimuru.blocks.mlp import MlpBlock
from rimuru.blocks.moe import MoEBlock, SigmoidRouting
from rimuru.blocks.residual import SinkhornStreamsResidual
from rimuru.config import DTYPE_BYTES
from rimuru.errors import StartupError
from rimuru.models import positions
from rimuru.models.config_values import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.schemes import read_scheme
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import PLAIN, ExpertFormats

logger = logging.getLogger(__name__)

_MAX_EXPERTS = 2048
_MAX_GROUPS = 32
_MAX_VOCAB = 1 << 24
_MAX_STREAMS, _MAX_ITERATIONS = 4, 100

COMMON_DEFAULTS = {
    "hidden_act": "silu",
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
}
SILU_KEY = "hidden_act", "silu", "swish"  # the key that names the activation, and its spellings
HYBRID_TYPES = ("full_attention", "attention"), ("linear_attention", "mamba")


def layer_numbers(config: ConfigValues) -> range:
    return range(config.count("num_hidden_layers", MAX_LAYERS))


def vocab_size(config: ConfigValues) -> int:
    return config.count("vocab_size", _MAX_VOCAB)


def layer_types(
    config: ConfigValues, full: tuple[str, ...], other: tuple[str, ...], key: str = "layer_types"
) -> list[bool]:
    """Whether each layer has one of the names in `full`, which are usually those of full attention."""
    kinds, count, known = config.get(key), len(layer_numbers(config)), other + full
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise config.invalid(key, f"a list of {count} (num_hidden_layers) from {', '.join(known)}")
    return [kind in full for kind in kinds]


def attention(
    config: ConfigValues, rope: positions.Extent = "whole", widest: int = MAX_HEAD_SIZE, **fields: Any
) -> AttentionBlock:
    heads = config.count("num_attention_heads", MAX_HEADS)
    key = "num_key_value_heads"
    kv_heads = config.divisor(key, heads, "num_attention_heads") if config.is_set(key) else heads
    if config.is_set("head_dim"):
        size, origin = config.count("head_dim", MAX_WIDTH), "head_dim"
    else:
        size, origin = config.count("hidden_size", MAX_WIDTH) // heads, "hidden_size / num_attention_heads"
    if size % 2 or not 2 <= size <= widest:
        raise StartupError(
            f"a head size of {size} ({origin} in config.json) is not supported: "
            f"use a checkpoint whose head size is even and at most {widest}"
        )
    fields = {"scale": size**-0.5} | fields
    rotation = NO_ROPE if rope == "none" else positions.read_rope(config, size, rope)
    return AttentionBlock(heads=heads, kv_heads=kv_heads, head_size=size, rope=rotation, **fields)


def attention_biases(config: ConfigValues) -> dict[str, Any]:
    """For families in which `attention_bias` covers all four projections."""
    return dict.fromkeys(("qkv_bias", "out_bias"), config.switch("attention_bias"))


def mlp(config: ConfigValues) -> MlpBlock:
    return MlpBlock(config.count("intermediate_size", MAX_WIDTH))


def moe(
    config: ConfigValues,
    count_key: str,
    width_key: str,
    top_k_key: str = "num_experts_per_tok",
    kind: type[MoEBlock] = MoEBlock,
    **fields: Any,
) -> MoEBlock:
    # transformers saves some families' count under this name, whatever their releases call it.
    experts = config.count(
        "num_local_experts" if config.is_set("num_local_experts") else count_key, _MAX_EXPERTS
    )
    scheme = read_scheme(config)
    format = scheme.routed or scheme.format if scheme else PLAIN
    return kind(
        experts=experts,
        top_k=config.count(top_k_key, experts),
        width=config.count(width_key, MAX_WIDTH),
        formats=ExpertFormats(format, format),
        **fields,
    )


def sigmoid_moe(config: ConfigValues, **fields: Any) -> MoEBlock:
    """By DeepSeek-V3's keys, but for the shared expert's."""
    groups = config.count("n_group", _MAX_GROUPS)
    routing = SigmoidRouting(
        groups=groups,
        kept_groups=config.count("topk_group", groups),
        renormalise=config.switch("norm_topk_prob"),
        scale=config.scale("routed_scaling_factor"),
    )
    block = moe(config, "n_routed_experts", "moe_intermediate_size", routing=routing, **fields)
    group, rest = divmod(block.experts, groups)
    if rest or group < 2 or group * routing.kept_groups < block.top_k:
        wanted = "a divisor of the experts that leaves two in a group, and num_experts_per_tok in topk_group"
        raise config.invalid("n_group", wanted)
    return block


def sinkhorn_streams(config: ConfigValues, weighs_final: bool) -> SinkhornStreamsResidual:
    return SinkhornStreamsResidual(
        streams=config.count("hc_mult", _MAX_STREAMS, least=2),
        iterations=config.count("hc_sinkhorn_iters", _MAX_ITERATIONS),
        eps=config.scale("hc_eps"),
        weighs_final=weighs_final,
    )


def decoder(
    config: ConfigValues,
    layers: Iterable[tuple[Block, ...]],
    windowed: bool = False,
    activation: tuple[str, ...] = SILU_KEY,
    **fields: Any,
) -> ModelSpec:
    """A `windowed` model would slide in layers that cannot here, so its context ends at `sliding_window`."""
    scheme, layers = read_scheme(config), tuple(layers)
    key, *names = activation
    if config.get(key) not in names:
        raise config.invalid(key, f"{names[0]!r}, the only activation supported")
    ropes = [
        block.rope
        for layer in layers
        for block in layer
        if isinstance(block, RotaryBlock) and PagedCache in map(type, block.caches())
    ]
    if not ropes:
        raise config.invalid("layer_types", "a list with at least one full_attention layer")
    context = positions.context_length(config, ropes[0])
    fields = {"dense_format": scheme.format if scheme else PLAIN} | fields
    return ModelSpec(
        family=config.get("model_type"),
        dtype=_dtype(config),
        vocab_size=vocab_size(config),
        max_positions=positions.within_window(config, context) if windowed else context,
        tied_head=config.switch("tie_word_embeddings"),
        hidden_size=config.count("hidden_size", MAX_WIDTH),
        norm_eps=config.scale("rms_norm_eps"),
        layers=layers,
        quant_method=scheme.method if scheme else None,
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
