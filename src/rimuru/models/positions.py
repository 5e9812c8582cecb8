"""What a config.json says of positions: RoPE, its scaling, sliding windows, and the length of the context."""

import logging
import math
import reprlib
from typing import Any

from rimuru.errors import StartupError
from rimuru.models.config_values import MAX_LAYERS, ConfigValues
from rimuru.models.spec import WindowSpec, Yarn

logger = logging.getLogger(__name__)

DEFAULT_THETA = 10_000.0
_MAX_POSITIONS = (1 << 31) - 1
_ATTENTION_KINDS = ("sliding_attention", "full_attention")
_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def no_rope(config: ConfigValues, head_size: int) -> dict[str, Any]:
    return {"rope_theta": DEFAULT_THETA, "unrotated": head_size, "max_positions": _stated_positions(config)}


def whole_rope(config: ConfigValues, head_size: int) -> dict[str, Any]:
    fields = partial_rope(config, head_size)
    if fields["unrotated"]:
        raise _settings(config).invalid("partial_rotary_factor", "1, since this family rotates whole heads")
    return fields


def partial_rope(config: ConfigValues, head_size: int) -> dict[str, Any]:
    rope = _settings(config)
    yarn = _yarn(rope) if _is_scaled(config) else None
    part = rope.scale("partial_rotary_factor") if rope.is_set("partial_rotary_factor") else 1
    rotated = int(head_size * part)
    if rotated % 2 or not 2 <= rotated <= head_size:
        raise rope.invalid("partial_rotary_factor", f"an even number's share of the head size, {head_size}")
    # Recipes for YaRN leave max_position_embeddings as it was.
    stretched = 0 if yarn is None else round(yarn.factor * yarn.original_positions)
    return {
        "rope_theta": rope.scale("rope_theta"),
        "unrotated": head_size - rotated,
        "yarn": yarn,
        "max_positions": max(_stated_positions(config), stretched),
    }


def gpt_oss_rope(config: ConfigValues, head_size: int) -> dict[str, Any]:
    if not any(map(config.is_set, _SPELLINGS)):
        config = config.under({"rope_parameters": _GPT_OSS_YARN})
    return whole_rope(config, head_size)


def sliding_layers(config: ConfigValues) -> WindowSpec | None:
    """Without `layer_types`, the even layers slide."""
    count = config.count("num_hidden_layers", MAX_LAYERS)
    kinds = config.get("layer_types")
    if kinds is None:
        kinds = [_ATTENTION_KINDS[index % 2] for index in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in _ATTENTION_KINDS for k in kinds):
        raise config.invalid("layer_types", f"a list of {count} of {' or '.join(_ATTENTION_KINDS)}")
    layers = tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    if len(layers) == count:
        raise config.invalid("layer_types", "a list with at least one full_attention layer")
    if not layers:
        return None
    return WindowSpec(layers=layers, tokens=config.count("sliding_window", _MAX_POSITIONS, least=2))


def within_window(config: ConfigValues, positions: int) -> int:
    if not config.is_set("sliding_window"):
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


def _stated_positions(config: ConfigValues, key: str = "max_position_embeddings") -> int:
    return config.count(key, _MAX_POSITIONS, least=2)


# Scaling added under the older name keeps the base that the checkpoint gives under the newer.
_SPELLINGS = ("rope_scaling", "rope_parameters")


def _settings(config: ConfigValues) -> ConfigValues:
    """mRoPE's keys are not read: a text token has the same position on all three of its axes."""
    for key in _SPELLINGS:
        if any(isinstance(value, dict) for value in config.mapping(key).values()):
            raise config.invalid(key, "the same for every layer")
    return config.under(*map(config.mapping, _SPELLINGS))


def _is_scaled(config: ConfigValues) -> bool:
    for key in _SPELLINGS:
        settings = config.mapping(key)
        for name in ("rope_type", "type"):
            if name not in settings:
                continue
            if settings[name] not in ("default", "yarn"):
                raise StartupError(
                    f"RoPE scaling of type {reprlib.repr(settings[name])} ({key} in config.json) is not "
                    "supported: use 'yarn', or remove the scaling if it was added to lengthen the context"
                )
            return settings[name] == "yarn"
    return False


def _yarn(rope: ConfigValues) -> Yarn:
    key = "original_max_position_embeddings"
    original = _stated_positions(rope, key) if rope.is_set(key) else _stated_positions(rope)
    factor = rope.scale("factor") if rope.is_set("factor") else _stated_positions(rope) / original
    if not 1 <= factor <= _MAX_POSITIONS // original or not (rope.is_set("factor") or factor > 1):
        raise rope.invalid("factor", f"from 1 to {_MAX_POSITIONS // original} for YaRN")
    if rope.scale("rope_theta") <= 1:
        raise rope.invalid("rope_theta", "above 1 for YaRN")

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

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
