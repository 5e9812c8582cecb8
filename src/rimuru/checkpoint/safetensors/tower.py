"""A vision tower's settings and tensors in a checkpoint as transformers saves it."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from rimuru.blocks.tower import Tower
from rimuru.checkpoint.file_names import IMAGE_PROCESSOR, PROCESSOR
from rimuru.checkpoint.json_files import read_object
from rimuru.checkpoint.safetensors.files import WeightFiles
from rimuru.checkpoint.safetensors.headers import StoredTensor
from rimuru.checkpoint.safetensors.layout import Layout, Rectangle, Weight
from rimuru.checkpoint.safetensors.matching import require_match
from rimuru.checkpoint.safetensors.packing import Wanted
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec
from rimuru.models.towers import with_tower

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(?:model\.(?:language_model\.)*)?((?:visual|vision_tower|embed_vision)\..+)")


def tower_name(tensor: str) -> str | None:
    """Without the prefix that transformers' versions differ in. `None` for any other tensor."""
    return found[1] if (found := _NAME.fullmatch(tensor)) else None


def with_stored_tower(
    spec: ModelSpec, config: Mapping[str, Any], files: WeightFiles, tensors: Collection[str]
) -> ModelSpec:
    """A tower that cannot run leaves the model to read text. `tensors` is empty if they are not known."""
    stored = set(filter(None, map(tower_name, tensors)))
    if tensors and not stored:
        return spec
    try:
        nested = ConfigValues(read_object(files.folder / PROCESSOR)).mapping("image_processor")
        seeing = with_tower(spec, config, nested or read_object(files.folder / IMAGE_PROCESSOR))
        if stored and seeing.tower and (odd := stored ^ seeing.tower.stored_shapes.keys()):
            raise StartupError(f"it is quantised, or not what config.json describes (see {min(odd)!r})")
        if stored and seeing.tower and (lost := files.lost(lambda tensor: tower_name(tensor) is not None)):
            raise StartupError(f"the folder lacks {lost[0]!r}")
    except StartupError as error:
        logger.warning("The model will read only text, since its vision tower cannot run: %s", error)
        return spec
    return seeing


def tower_layout(tower: Tower, family: str, tensors: Mapping[str, StoredTensor]) -> Layout:
    """Its dense weights have the names of `Tower.stored_shapes`. Leading dimensions count as rows."""
    stored = {own: tensor for name, tensor in tensors.items() if (own := tower_name(name))}
    try:
        require_match([Wanted(*each) for each in tower.stored_shapes.items()], stored, family)
    except StartupError as error:
        raise StartupError(f"{error} Or start with --language-model-only.") from None
    weights = {}
    for name, tensor in stored.items():
        rows, columns = math.prod(tensor.shape[:-1]), tensor.shape[-1]
        weights[name] = Weight(
            (Rectangle(tensor.name, range(rows), range(columns), columns),), (rows, columns)
        )
    return Layout(weights, {}, {}, {})
