"""The sampling settings of requests that bring none."""

import logging
from pathlib import Path

from rimuru.checkpoint.file_names import GENERATION_CONFIG
from rimuru.checkpoint.json_files import read_object
from rimuru.errors import RequestError, StartupError
from rimuru.sampling import SamplingParams
from rimuru.server.settings import ServerSettings
from rimuru.text.fields import Json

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


def read_sampling_defaults(checkpoint: Path, settings: ServerSettings) -> Json:
    """Fields of `SamplingParams`. Its `max_tokens` is a ceiling over every request's own."""
    overrides = settings.override_generation_config
    if unknown := sorted(set(overrides).difference(_NAMES)):
        raise StartupError(
            f"--override-generation-config cannot set {unknown[0][:100]!r}: it takes {', '.join(_NAMES)}"
        )
    mode = settings.generation_config
    path = (checkpoint if mode in ("auto", "vllm") else Path(mode)) / GENERATION_CONFIG
    if mode not in ("auto", "vllm") and not path.exists():
        raise StartupError(
            f"--generation-config finds no {path}: give auto, vllm, or a folder with that file"
        )
    given = ({} if mode == "vllm" else read_object(path)) | dict(overrides)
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
    return defaults
