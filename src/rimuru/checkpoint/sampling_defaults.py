"""The sampling settings of requests that bring none."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rimuru.checkpoint.file_names import GENERATION_CONFIG
from rimuru.checkpoint.json_files import read_object
from rimuru.errors import RequestError, StartupError
from rimuru.sampling import SamplingParams

logger = logging.getLogger(__name__)

_NAMES = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
)


class SamplingDefaults(NamedTuple):
    fields: dict[str, Any]  # of `SamplingParams`
    ceiling: int | None = None  # the operator's, over every request's `max_tokens`


def read_sampling_defaults(
    checkpoint: Path, mode: str = "auto", overrides: Mapping[str, Any] | None = None
) -> SamplingDefaults:
    """`mode` and `overrides` are the operator's: --generation-config and --override-generation-config."""
    overrides = overrides or {}
    if unknown := sorted(set(overrides).difference(_NAMES)):
        raise StartupError(
            f"--override-generation-config cannot set {unknown[0][:100]!r}: it takes {', '.join(_NAMES)}"
        )
    path = (checkpoint if mode in ("auto", "vllm") else Path(os.path.expanduser(mode))) / GENERATION_CONFIG
    if mode not in ("auto", "vllm") and not path.exists():
        raise StartupError(
            f"--generation-config finds no {path}: give auto, vllm, or a folder with that file"
        )
    given = ({} if mode == "vllm" else read_object(path)) | dict(overrides)
    if given.get("suppress_tokens"):
        raise StartupError(
            f"{path} has suppress_tokens, which is not supported: start with --generation-config vllm to "
            "serve the model without that file's settings, and bar those tokens with logit_bias"
        )
    defaults = {}
    for name in _NAMES:
        if given.get(name) is None:
            continue
        field = "max_tokens" if name == "max_new_tokens" else name
        try:
            defaults[field] = getattr(SamplingParams(**{field: given[name]}), field)
        except RequestError as error:
            source = "--override-generation-config" if name in overrides else path
            raise StartupError(
                f"{source} gives an unusable {name} ({error}): set it with --override-generation-config"
            ) from None
    if defaults:
        logger.info("Sampling defaults: %s", ", ".join(f"{name} {value}" for name, value in defaults.items()))
    is_operators = mode != "auto" or "max_new_tokens" in overrides
    return SamplingDefaults(defaults, defaults.get("max_tokens") if is_operators else None)
