"""Reads the arguments of `LLM`: the flags of `rimuru serve`, with underscores and Python's values."""

import dataclasses
import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from pydantic import BaseModel, ConfigDict, ValidationError

from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.foreign_flags import IGNORED, REFUSED, Foreign
from rimuru.text.images.settings import ImageSettings
from rimuru.utils.children import environment
from rimuru.utils.units import parse_count, parse_size
from rimuru.vllm_settings import HUB_VARIABLES, SPECULATIVE_KEYS, ForeignSetting, judge, with_own_values

_SERVER_ONLY = Foreign(
    """--host= --port= --served-model-name+ --api-key+ --api-key-file= --max-queued-requests=
    --max-num-queued-reqs= --shutdown-timeout= --health-timeout= --sleep-idle-seconds= --root-path=
    --allowed-origins= --allowed-methods= --allowed-headers= --allowed-hosts+ --allow-credentials
    --enable-log-requests --disable-log-requests --disable-uvicorn-access-log""",
    "an LLM has no HTTP server",
)
_FOREIGN = {
    flag.rstrip("=+").split("/")[0][2:].replace("-", "_"): entry
    for entry in (*IGNORED, *REFUSED, _SERVER_ONLY)
    for flag in entry.flags.split()
    if flag.startswith("--")
}
_ENGINE_FIELDS = [field.name for field in dataclasses.fields(EngineConfig)]
_COUNTS = ("max_model_len", "max_num_batched_tokens")


class OfflineSettings(BaseModel):
    """Those that are not the engine's."""

    model_config = ConfigDict(strict=True)

    chat_template: str | Path | None = None
    default_chat_template_kwargs: dict[str, Any] = {}
    generation_config: str | Path = "auto"
    override_generation_config: dict[str, Any] = {}
    allowed_media_domains: Sequence[str] = ()
    limit_mm_per_prompt: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    download_dir: str | Path | None = None
    hf_token: str | bool | None = None  # True asks for the stored one

    def images(self) -> ImageSettings:
        return ImageSettings(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(ImageSettings)}
        )

    @contextmanager
    def hub_access(self) -> Iterator[None]:
        """The hub's client reads its cache's place once, on import. Other ranks read the variables."""
        given = {HUB_VARIABLES[name]: getattr(self, name) for name in HUB_VARIABLES}
        variables = {name: os.fspath(value) for name, value in given.items() if value and value is not True}
        with environment(variables), ExitStack() as changes:
            if self.download_dir:
                changes.callback(setattr, constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
                constants.HF_HUB_CACHE = os.path.expanduser(self.download_dir)
            yield


def read_arguments(
    model: str, revision: str | None, arguments: Mapping[str, Any]
) -> tuple[EngineConfig, OfflineSettings]:
    """`None` means the default."""
    given = dict(arguments)
    if "device_memory_utilization" in given and given.get("gpu_memory_utilization") is None:
        given["gpu_memory_utilization"] = given.pop("device_memory_utilization")
    known = [*_ENGINE_FIELDS, *OfflineSettings.model_fields, *SPECULATIVE_KEYS, *_FOREIGN]
    for name in sorted(given.keys() - known):
        likely = difflib.get_close_matches(name, [*known, "revision", "hf_overrides"], n=1)
        remedy = f"did you mean {likely[0]}?" if likely else "it takes the flags of `rimuru serve`"
        raise StartupError(f"LLM has no setting {name!r}: {remedy}")
    given = with_own_values({name: value for name, value in given.items() if value is not None})
    foreign = [ForeignSetting(name, given[name], _FOREIGN[name]) for name in given if name in _FOREIGN]
    judge(foreign, model, revision)
    config = EngineConfig(
        **{name: _engine_value(name, given[name]) for name in _ENGINE_FIELDS if name in given}
    )
    try:
        return config, OfflineSettings.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise StartupError(f"{fault['loc'][0]} cannot take this value: {fault['msg']}") from None


def _engine_value(name: str, value: Any) -> Any:
    try:
        if name.endswith("_memory") and isinstance(value, str):
            return parse_size(value)
        if name in _COUNTS and (isinstance(value, str) or value == -1):
            return parse_count(str(value))
    except ValueError as error:
        raise StartupError(f"{name}: {error}") from None
    return str(value).removeprefix("torch.") if name == "dtype" else value
