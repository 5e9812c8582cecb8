"""Granite 4: Mamba2 layers between Granite's attention layers, and a shared expert."""

import math

from rimuru.blocks.mlp import MlpBlock
from rimuru.blocks.recurrent import Mamba2Block
from rimuru.errors import StartupError
from rimuru.models import wiring
from rimuru.models.config_values import MAX_CONV_TAPS, MAX_HEAD_SIZE, MAX_WIDTH, ConfigValues
from rimuru.models.families import granitemoe
from rimuru.models.spec import ModelSpec

DEFAULTS = granitemoe.DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_head": "auto",
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
# JSON has no infinity, so transformers saves it as an object.
_NO_STEP_LIMIT = (None, [0, math.inf], (0, math.inf), [0, {"__float__": "Infinity"}])


def wire(config: ConfigValues) -> ModelSpec:
    if config.get("num_local_experts") == 0:
        raise StartupError(
            "num_local_experts in config.json is 0, so this Granite is a dense model: "
            "use a Mixture-of-Experts checkpoint, such as granite-4.0-h-tiny"
        )
    if (kind := config.get("position_embedding_type")) not in ("rope", "nope", None):
        raise config.invalid("position_embedding_type", "'rope' or 'nope'")
    attention = granitemoe.attention(config, "whole" if kind == "rope" else "none")
    shared = MlpBlock(config.count("shared_intermediate_size", MAX_WIDTH), granitemoe.names("shared_mlp"))
    moe = granitemoe.moe(config, shared)
    attends = wiring.layer_types(config, *wiring.HYBRID_TYPES)
    layers = [(attention if full else _mamba2(config), moe) for full in attends]
    return wiring.decoder(config, layers, **granitemoe.multipliers(config))


def require_no_step_limit(config: ConfigValues, key: str) -> None:
    if config.get(key) not in _NO_STEP_LIMIT:
        raise config.invalid(key, "0 to infinity, since a limit on the step is not supported")


def _mamba2(config: ConfigValues) -> Mamba2Block:
    if config.switch("mamba_proj_bias"):
        raise config.invalid("mamba_proj_bias", "false, since Mamba2's projection biases are not supported")
    require_no_step_limit(config, "time_step_limit")
    width = config.count("mamba_expand", MAX_WIDTH) * config.count("hidden_size", MAX_WIDTH)
    heads = config.divisor("mamba_n_heads", width, "mamba_expand * hidden_size")
    size = width // heads
    if config.get("mamba_d_head") not in ("auto", size):
        raise config.invalid("mamba_d_head", f"mamba_expand * hidden_size / mamba_n_heads ({size})")
    if size > MAX_HEAD_SIZE:
        raise config.invalid("mamba_n_heads", f"large enough for heads of at most {MAX_HEAD_SIZE} values")
    return Mamba2Block(
        key_heads=config.divisor("mamba_n_groups", heads, "mamba_n_heads"),
        value_heads=heads,
        key_size=config.count("mamba_d_state", MAX_HEAD_SIZE),
        value_size=size,
        conv_taps=config.count("mamba_d_conv", MAX_CONV_TAPS, least=2),
        conv_bias=config.switch("mamba_conv_bias"),
    )
