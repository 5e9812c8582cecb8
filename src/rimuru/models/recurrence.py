"""What a hybrid's config.json says of its recurrent layers."""

import math

from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import RecurrentSpec

_RECURRENT = ("linear_attention", "mamba")
_ATTENTION = ("full_attention", "attention")
_MAX_TAPS = 8
# JSON has no infinity, so transformers saves it as an object.
_NO_STEP_LIMIT = (None, [0, math.inf], (0, math.inf), [0, {"__float__": "Infinity"}])


def gated_delta(config: ConfigValues) -> RecurrentSpec | None:
    if config.is_set("layer_types"):
        layers = _listed_layers(config)
    else:
        count = config.count("num_hidden_layers", MAX_LAYERS)
        interval = config.count("full_attention_interval", count)
        layers = tuple(index for index in range(count) if (index + 1) % interval)
    if not layers:
        return None
    value_heads = config.count("linear_num_value_heads", MAX_HEADS)
    return RecurrentSpec(
        kind="gated_delta",
        layers=layers,
        key_heads=config.divisor("linear_num_key_heads", value_heads, "linear_num_value_heads"),
        value_heads=value_heads,
        key_size=config.count("linear_key_head_dim", MAX_HEAD_SIZE),
        value_size=config.count("linear_value_head_dim", MAX_HEAD_SIZE),
        conv_taps=config.count("linear_conv_kernel_dim", _MAX_TAPS, least=2),
    )


def mamba2(config: ConfigValues) -> RecurrentSpec | None:
    if not (layers := _listed_layers(config)):
        return None
    if config.switch("mamba_proj_bias"):
        raise config.invalid("mamba_proj_bias", "false, since Mamba2's projection biases are not supported")
    if config.get("time_step_limit") not in _NO_STEP_LIMIT:
        raise config.invalid("time_step_limit", "0 to infinity, since a limit on the step is not supported")
    width = config.count("mamba_expand", MAX_WIDTH) * config.count("hidden_size", MAX_WIDTH)
    heads = config.divisor("mamba_n_heads", width, "mamba_expand * hidden_size")
    size = width // heads
    if config.get("mamba_d_head") not in ("auto", size):
        raise config.invalid("mamba_d_head", f"mamba_expand * hidden_size / mamba_n_heads ({size})")
    if size > MAX_HEAD_SIZE:
        raise config.invalid("mamba_n_heads", f"large enough for heads of at most {MAX_HEAD_SIZE} values")
    return RecurrentSpec(
        kind="mamba2",
        layers=layers,
        key_heads=config.divisor("mamba_n_groups", heads, "mamba_n_heads"),
        value_heads=heads,
        key_size=config.count("mamba_d_state", MAX_HEAD_SIZE),
        value_size=size,
        conv_taps=config.count("mamba_d_conv", _MAX_TAPS, least=2),
        conv_bias=config.switch("mamba_conv_bias"),
    )


def _listed_layers(config: ConfigValues) -> tuple[int, ...]:
    kinds, count = config.get("layer_types"), config.count("num_hidden_layers", MAX_LAYERS)
    known = _RECURRENT + _ATTENTION
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise config.invalid("layer_types", f"a list of {count} (num_hidden_layers) from {', '.join(known)}")
    layers = tuple(index for index, kind in enumerate(kinds) if kind in _RECURRENT)
    if len(layers) == count:
        raise StartupError(
            "layer_types in config.json has no attention layer, which is not supported: "
            "use a checkpoint with at least one"
        )
    return layers
