"""What a config.json and an image processor's settings say of a model's vision tower."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rimuru.blocks.tower import GemmaTower, QwenTower, Vision
from rimuru.errors import StartupError
from rimuru.images import MAX_BUDGET, MAX_SCALED_PIXELS, ImageFormat, ImageTokens
from rimuru.models.config_values import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.positions import SPELLINGS
from rimuru.models.spec import ModelSpec

_GELU = "gelu_pytorch_tanh"
_MAX_PATCH, _MAX_MERGE = 64, 8
# transformers' defaults, and then those of the releases' image processors.
QWEN_DEFAULTS: dict[str, Any] = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": _GELU,
    "intermediate_size": 4304,
    "num_heads": 16,
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
_QWEN_TOKENS = {"vision_start_token_id": 248_053, "image_token_id": 248_056, "vision_end_token_id": 248_054}
_QWEN_SIZE = {"shortest_edge": 65_536, "longest_edge": 16_777_216}  # areas, despite their names
GEMMA_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": _GELU,
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
    "standardize": False,
}
_GEMMA_TOKENS = {"boi_token_id": 255_999, "image_token_id": 258_880, "eoi_token_id": 258_882}


def with_tower(spec: ModelSpec, config: Mapping[str, Any], processor: Mapping[str, Any]) -> ModelSpec:
    """`config` has the language model's keys at the top. Raises `StartupError` if the tower cannot run."""
    values, read = ConfigValues(config), _READERS.get(spec.family)
    if read is None or not values.is_set("vision_config"):
        return spec
    return read(spec, values, ConfigValues(processor))


def _qwen(spec: ModelSpec, config: ConfigValues, processor: ConfigValues) -> ModelSpec:
    own = ConfigValues(config.mapping("vision_config"), QWEN_DEFAULTS)
    _require(own, hidden_act=_GELU, in_channels=3, out_hidden_size=spec.hidden_size)
    if own.get("deepstack_visual_indexes"):
        raise own.invalid("deepstack_visual_indexes", "empty")
    width, grid = own.count("hidden_size", MAX_WIDTH), own.count("num_position_embeddings", MAX_WIDTH)
    if math.isqrt(grid) ** 2 != grid:
        raise own.invalid("num_position_embeddings", "a square")
    heads = own.divisor("num_heads", width, "the tower's hidden_size")
    tower = QwenTower(
        depth=own.count("depth", MAX_LAYERS),
        width=width,
        heads=heads,
        head_size=_head_size(own, "num_heads", width // heads),
        mlp_width=own.count("intermediate_size", MAX_WIDTH),
        patch_size=own.count("patch_size", _MAX_PATCH),
        merge=own.count("spatial_merge_size", _MAX_MERGE),
        frames=own.count("temporal_patch_size", _MAX_MERGE),
        positions=math.isqrt(grid),
        out_width=spec.hidden_size,
        theta=_theta(own, 10_000.0),
        mean=_colours(processor, "image_mean"),
        deviation=_colours(processor, "image_std"),
    )
    size = ConfigValues(processor.mapping("size"))
    least, most = (
        _setting(processor, key, MAX_SCALED_PIXELS, _setting(size, edge, MAX_SCALED_PIXELS, default))
        for key, (edge, default) in zip(("min_pixels", "max_pixels"), _QWEN_SIZE.items(), strict=True)
    )
    format = ImageFormat(
        tokens=_tokens(spec, config, _QWEN_TOKENS),
        patch_size=tower.patch_size,
        merge=tower.merge,
        min_pixels=least,
        max_pixels=most,
    )
    return replace(spec, tower=tower, vision=Vision(format=format, axis_pairs=_axis_pairs(config)))


def _gemma(spec: ModelSpec, config: ConfigValues, processor: ConfigValues) -> ModelSpec:
    own = ConfigValues(config.mapping("vision_config"), GEMMA_DEFAULTS)
    heads = own.count("num_attention_heads", MAX_HEADS)
    _require(own, hidden_activation=_GELU, num_key_value_heads=heads)
    if own.get("use_clipped_linears"):
        raise own.invalid("use_clipped_linears", "false, as in the 26B and the 31B")
    merge = own.count("pooling_kernel_size", _MAX_MERGE)
    tower = GemmaTower(
        depth=own.count("num_hidden_layers", MAX_LAYERS),
        width=own.count("hidden_size", MAX_WIDTH),
        heads=heads,
        head_size=_head_size(own, "head_dim", own.count("head_dim", MAX_HEAD_SIZE)),
        mlp_width=own.count("intermediate_size", MAX_WIDTH),
        patch_size=own.count("patch_size", _MAX_PATCH),
        merge=merge,
        positions=own.count("position_embedding_size", MAX_WIDTH, least=merge * MAX_BUDGET),
        out_width=spec.hidden_size,
        theta=_theta(own, 100.0),
        eps=own.scale("rms_norm_eps"),
        standardises=own.switch("standardize"),
    )
    format = ImageFormat(
        tokens=_tokens(spec, config, _GEMMA_TOKENS),
        patch_size=tower.patch_size,
        merge=merge,
        budget=_setting(processor, "max_soft_tokens", MAX_BUDGET, 280),
        two_way=config.get("use_bidirectional_attention") == "vision",
    )
    return replace(spec, tower=tower, vision=Vision(format=format))


def _require(own: ConfigValues, **values: Any) -> None:
    for key, value in values.items():
        if own.get(key) != value:
            raise own.invalid(key, f"{value!r} in vision_config")


def _head_size(own: ConfigValues, key: str, size: int) -> int:
    if size % 8 or size > MAX_HEAD_SIZE:
        raise own.invalid(key, f"such that the tower's heads are a multiple of 8 wide, up to {MAX_HEAD_SIZE}")
    return size


def _theta(own: ConfigValues, default: float) -> float:
    return own.under(own.mapping("rope_parameters")).over({"rope_theta": default}).scale("rope_theta")


def _tokens(spec: ModelSpec, config: ConfigValues, defaults: Mapping[str, int]) -> ImageTokens:
    return ImageTokens(*(config.over(defaults).count(key, spec.vocab_size - 1, least=0) for key in defaults))


def _setting(processor: ConfigValues, key: str, most: int, default: int) -> int:
    value = processor.get(key) if processor.is_set(key) else default
    if type(value) not in (int, float) or not 1 <= value <= most:
        raise StartupError(f"{key} in the image processor's settings must be a number from 1 to {most}")
    return int(value)


def _colours(processor: ConfigValues, key: str) -> tuple[float, ...]:
    match processor.get(key):
        case None:
            return 0.5, 0.5, 0.5
        case [float(), float(), float()] as values if all(0 < value < 1 for value in values):
            return tuple(values)
    raise StartupError(f"{key} in the image processor's settings must be three numbers between 0 and 1")


def _axis_pairs(config: ConfigValues) -> tuple[int, int]:
    rope = config.under(*map(config.mapping, SPELLINGS)).over({"mrope_section": [11, 11, 10]})
    match rope.get("mrope_section"):
        case [int(), int(rows), int(columns)] if (
            0 <= min(rows, columns) <= max(rows, columns) <= MAX_HEAD_SIZE
        ):
            return rows, columns
    raise rope.invalid("mrope_section", "three counts of pairs")


_READERS = {"qwen3_5_moe": _qwen, "qwen4_exp": _qwen, "gemma4": _gemma}
