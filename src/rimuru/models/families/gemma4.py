"""Gemma 4: sliding and global attention with heads of two sizes, and GELU experts beside a plain MLP."""

from dataclasses import replace
from typing import Any

from rimuru.blocks.attention import AttentionBlock, Yarn
from rimuru.blocks.block import Block
from rimuru.blocks.moe import BranchedMoEBlock, SoftmaxRouting, separate, stacked
from rimuru.blocks.residual import SandwichResidual
from rimuru.models import positions, wiring
from rimuru.models.config_values import MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import GELU

DEFAULTS: dict[str, Any] = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "attention_k_eq_v": False,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "enable_moe_block": False,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_WIDEST_GLOBAL_HEAD = 512
_PERIOD = 6  # without `layer_types`, the last of every so many layers is global


def wire(config: ConfigValues) -> ModelSpec:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.get(key):
            raise config.invalid(key, "0, as in the 26B and the 31B: E2B and E4B are not supported")
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        raise config.invalid("use_bidirectional_attention", "null or 'vision', so that text is causal")
    if config.is_set("layer_types"):
        sees_all = wiring.layer_types(config, ("full_attention",), ("sliding_attention",))
    else:
        sees_all = [index % _PERIOD == _PERIOD - 1 for index in wiring.layer_numbers(config)]
    sees_all[-1] = True  # as in transformers, whatever the config says
    sliding = _attention(config, "sliding_attention", window=positions.window(config), window_grows=True)
    full = _attention(
        config.under(_global_sizes(config, sees_all)),
        "full_attention",
        widest=_WIDEST_GLOBAL_HEAD,
        keys_as_values=config.switch("attention_k_eq_v"),
    )
    mlp, cap = _mlp(config), "final_logit_softcapping"
    return wiring.decoder(
        config,
        [(full if each else sliding, mlp) for each in sees_all],
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        residual=SandwichResidual(),
        embedding_scale=config.count("hidden_size", MAX_WIDTH) ** 0.5,
        logit_cap=config.scale(cap) if config.is_set(cap) else None,
    )


def _attention(config: ConfigValues, layer_type: str, **fields: Any) -> AttentionBlock:
    fields |= wiring.attention_biases(config)
    block = wiring.attention(config, "none", scale=1.0, qk_norm=True, value_norm=True, **fields)
    rope = positions.read_layers_rope(config, block.head_size, layer_type)
    return replace(block, rope=rope._replace(tabled=isinstance(rope.scaling, Yarn)))  # it scales the table


def _global_sizes(config: ConfigValues, sees_all: list[bool]) -> dict[str, Any]:
    """The releases have keys of their own for these. transformers saves them by layer instead."""
    if not config.is_set("per_layer_config"):
        sizes = {"head_dim": config.count("global_head_dim", _WIDEST_GLOBAL_HEAD)}
        if config.switch("attention_k_eq_v") and config.is_set(key := "num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.divisor(key, config.get("num_attention_heads"), "the heads")
        return sizes
    listed = ConfigValues(config.mapping("per_layer_config"))
    by_layer = {key.lstrip("0") or "0": listed.mapping(key) for key in config.mapping("per_layer_config")}
    sizes = by_layer.get(str(len(sees_all) - 1), {})
    is_regular = all(by_layer.get(str(n), {}) == (sizes if each else {}) for n, each in enumerate(sees_all))
    if not is_regular or sizes.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.invalid("per_layer_config", "one head_dim and num_key_value_heads for all global layers")
    return sizes


def _mlp(config: ConfigValues) -> Block:
    plain = replace(wiring.mlp(config), activation=GELU)
    if not config.switch("enable_moe_block"):
        return plain
    return wiring.moe(
        config,
        "num_experts",
        "moe_intermediate_size",
        "top_k_experts",
        BranchedMoEBlock,
        routing=SoftmaxRouting(
            renormalise=True, modules=("router.proj",), expert_scales="router.per_expert_scale"
        ),
        stored_as=(stacked(""), separate(""), separate("moe")),
        activation=GELU,
        shared=plain,
    )
