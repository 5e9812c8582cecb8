"""What a config.json says of positions: RoPE, its scaling, sliding windows, and the length of the context."""

import logging
import math
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from rimuru.blocks.attention import Llama3Scaling, Proportional, Rope, Yarn
from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_LAYERS, ConfigValues

logger = logging.getLogger(__name__)

Extent = Literal["whole", "part", "none"]  # of a head, that a family's RoPE turns
# Scaling added under the older name keeps the base that the checkpoint gives under the newer.
SPELLINGS = ("rope_scaling", "rope_parameters")
_MAX_POSITIONS = (1 << 31) - 1


def read_rope(config: ConfigValues, head_size: int, extent: Extent) -> Rope:
    rope = _settings(config)
    scaling = _SCALINGS[_scaling_type(config)](rope)
    part = rope.scale("partial_rotary_factor") if rope.is_set("partial_rotary_factor") else 1
    rotated = int(head_size * part)
    if rotated % 2 or not 2 <= rotated <= head_size:
        raise rope.invalid("partial_rotary_factor", f"an even number's share of the head size, {head_size}")
    if extent == "whole" and rotated < head_size:
        raise rope.invalid("partial_rotary_factor", "1, since this family rotates whole heads")
    return Rope(rotated, rope.scale("rope_theta"), scaling)


def read_layers_rope(config: ConfigValues, head_size: int, layer_type: str) -> Rope:
    """For a family with settings for each type of layer, whose RoPE is for whole heads or proportional."""
    if config.is_set("rope_scaling"):
        raise config.invalid("rope_scaling", "absent, since rope_parameters has each layer type's settings")
    own = ConfigValues(config.mapping("rope_parameters")).mapping(layer_type)
    if not own:
        raise config.invalid("rope_parameters", f"an object with the settings of {layer_type}")
    if own.get("rope_type") != "proportional":
        return read_rope(config.under({"rope_parameters": own}), head_size, "whole")
    rope = ConfigValues(own, {"partial_rotary_factor": 1.0, "factor": 1.0})
    if rope.scale("factor") != 1:
        raise rope.invalid("factor", "1 for proportional RoPE")
    rotated = 2 * int(rope.scale("partial_rotary_factor") * head_size // 2)
    if not 2 <= rotated <= head_size:
        raise rope.invalid("partial_rotary_factor", f"a share of the head size, {head_size}")
    return Rope(rotated, rope.scale("rope_theta"), Proportional(head_size))


def score_factor(config: ConfigValues) -> float:
    """By which DeepSeek's scaling of RoPE multiplies attention's scores."""
    rope = _settings(config)
    scaling = _SCALINGS[_scaling_type(config)](rope)
    if scaling is None or not rope.get("mscale_all_dim"):
        return 1.0
    return _yarn_gain(max(scaling.factor, 1), rope.scale("mscale_all_dim")) ** 2


def context_length(config: ConfigValues, rope: Rope) -> int:
    """Recipes for YaRN leave max_position_embeddings as it was."""
    yarn = rope.scaling
    stretched = round(yarn.factor * yarn.original_positions) if isinstance(yarn, Yarn) else 0
    return max(_stated_positions(config), stretched)


def window(config: ConfigValues) -> int:
    return config.count("sliding_window", _MAX_POSITIONS, least=2)


def slides(config: ConfigValues, any_layer: Callable[[int], bool]) -> bool:
    """By Qwen's keys. Without `layer_types`, `any_layer` tells from `max_window_layers`."""
    if not config.switch("use_sliding_window"):
        return False
    if isinstance(kinds := config.get("layer_types"), list):
        return "sliding_attention" in kinds
    return any_layer(config.count("max_window_layers", MAX_LAYERS, least=0))


def within_window(config: ConfigValues, positions: int) -> int:
    if not config.is_set("sliding_window"):
        return positions
    if (tokens := window(config)) < positions:
        logger.warning(
            "The model attends to a sliding window, so its context is limited to that window: "
            "%d tokens instead of %d",
            tokens,
            positions,
        )
    return min(tokens, positions)


def _stated_positions(config: ConfigValues, key: str = "max_position_embeddings") -> int:
    return config.count(key, _MAX_POSITIONS, least=2)


def _original_positions(rope: ConfigValues) -> int:
    key = "original_max_position_embeddings"
    return _stated_positions(rope, key) if rope.is_set(key) else _stated_positions(rope)


def _settings(config: ConfigValues) -> ConfigValues:
    """mRoPE's keys are not read: a text token has the same position on all three of its axes."""
    for key in SPELLINGS:
        if any(isinstance(value, dict) for value in config.mapping(key).values()):
            raise config.invalid(key, "the same for every layer")
    return config.under(*map(config.mapping, SPELLINGS))


def _scaling_type(config: ConfigValues) -> str:
    for key in SPELLINGS:
        settings = config.mapping(key)
        for name in ("rope_type", "type"):
            if name not in settings:
                continue
            if settings[name] not in tuple(_SCALINGS):
                raise StartupError(
                    f"RoPE scaling of type {reprlib.repr(settings[name])} ({key} in config.json) is not "
                    "supported: use 'yarn' or 'llama3', or remove the scaling if it was added to lengthen "
                    "the context"
                )
            return settings[name]
    return "default"


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _yarn(rope: ConfigValues) -> Yarn:
    original = _original_positions(rope)
    factor = rope.scale("factor") if rope.is_set("factor") else _stated_positions(rope) / original
    if not 1 <= factor <= _MAX_POSITIONS // original or not (rope.is_set("factor") or factor > 1):
        raise rope.invalid("factor", f"from 1 to {_MAX_POSITIONS // original} for YaRN")
    if rope.scale("rope_theta") <= 1:
        raise rope.invalid("rope_theta", "above 1 for YaRN")

    gain = partial(_yarn_gain, factor)
    if rope.is_set("attention_factor"):
        attention_factor = rope.scale("attention_factor")
    elif rope.get("mscale_all_dim") and rope.get("mscale"):
        attention_factor = gain(rope.scale("mscale")) / gain(rope.scale("mscale_all_dim"))
    else:
        attention_factor = gain(1)
    given: dict[str, Any] = {key: rope.scale(key) for key in ("beta_fast", "beta_slow") if rope.get(key)}
    if rope.is_set("truncate"):
        given["truncate"] = rope.switch("truncate")
    return Yarn(factor=factor, original_positions=original, attention_factor=attention_factor, **given)


def _llama3(rope: ConfigValues) -> Llama3Scaling:
    low, high = rope.scale("low_freq_factor"), rope.scale("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", f"above low_freq_factor ({low:g})")
    return Llama3Scaling(rope.scale("factor"), _original_positions(rope), low, high)


_SCALINGS: dict[str, Callable[[ConfigValues], Yarn | Llama3Scaling | None]] = {
    "default": lambda rope: None,
    "yarn": _yarn,
    "llama3": _llama3,
}
