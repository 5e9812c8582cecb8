"""Profiles on disk, as docs/profiles.md describes them. Every version ever written stays readable."""

import json
import os
import re
import reprlib
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rimuru.errors import StartupError
from rimuru.experts.profiles.profile import ROUTER_SAMPLES, Profile, ProfiledModel
from rimuru.utils.atomic import atomic_write
from rimuru.utils.data_files import DataFileError, json_records, read_text

FORMAT = "rimuru-expert-profile"
VERSION = 1
_SUM_TOLERANCE = 0.005  # of a layer's probabilities
_OPENING = re.compile(rf'[\s\[]*\{{.*"format"\s*:\s*"{FORMAT}"', re.DOTALL | re.IGNORECASE)


class _Record(BaseModel):
    """Unknown keys are passed over, so that a later release can add some without a new version."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Model(_Record):
    name: str
    layers: int = Field(ge=1, le=1 << 16)
    experts_per_layer: int = Field(ge=1, le=1 << 16)
    experts_per_token: int = Field(ge=1, le=1 << 16)
    router_sample: list[Annotated[float, Field(ge=-1e30, le=1e30)]] = Field(
        min_length=ROUTER_SAMPLES, max_length=ROUTER_SAMPLES
    )
    routers_quantised: bool


class _Header(_Record):
    tokens: int = Field(ge=1, lt=1 << 63)
    model: _Model


class _Row(_Record):
    layer: int = Field(ge=0)
    expert: int = Field(ge=0)
    probability: float = Field(ge=0, le=1)


Record = TypeVar("Record", bound=_Record)


class _Damage(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def read_profile(path: Path) -> Profile:
    try:
        records = json_records(path, read_text(path))
        line, first = next(records, (1, {}))
        if first.get("format") != FORMAT:
            raise _Damage(line, f'a profile begins with an object whose "format" is "{FORMAT}"')
        if type(version := first.get("version")) is not int or version < 1:
            raise _Damage(line, f"version is {reprlib.repr(version)}, not a whole number from 1")
        if version > VERSION:
            raise StartupError(
                f"{path} is a profile of version {reprlib.repr(version)}, and this release reads up to "
                f"{VERSION}: upgrade Rimuru, or record it again with `rimuru profile`"
            )
        return _read_rows(_checked(_Header, line, first), line, records)
    except DataFileError as error:
        raise StartupError(str(error)) from None
    except _Damage as damage:
        raise StartupError(
            f"{path}, {damage}. Use an intact profile, or record one with `rimuru profile`"
        ) from None


def write_profile(path: Path, profile: Profile) -> None:
    """A reader finds the old file or the new one, whenever this is cut short."""
    header = {"format": FORMAT, "version": VERSION, "tokens": profile.tokens, "model": asdict(profile.model)}
    lines = [json.dumps(header)]
    for number in profile.order.tolist():
        layer, expert = divmod(number, profile.model.experts_per_layer)
        probability = profile.probabilities[number]
        lines.append(f'{{"layer": {layer}, "expert": {expert}, "probability": {probability:.6f}}}')
    try:
        with (
            atomic_write(Path(os.path.realpath(path))) as temporary,
            temporary.open("x", encoding="ascii") as file,
        ):
            file.write("\n".join(lines) + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise _unwritable(path, error) from None


def check_writable(path: Path) -> None:
    """For before the work whose result goes there. Only a profile, or an empty file, is ever replaced."""
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
            raise StartupError(f"{path} exists and is not a profile: remove it, or give another file's name")
    except OSError as error:
        raise _unwritable(path, error) from None


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return not start or bool(_OPENING.match(start.decode(json.detect_encoding(start), errors="replace")))


def _unwritable(path: Path, error: OSError) -> StartupError:
    return StartupError(
        f"{path} cannot be written ({error.strerror}): check that its folder exists, is writable and has room"
    )


def _checked(kind: type[Record], line: int, value: Any) -> Record:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise _Damage(line, f"{key} is missing") from None
        rule = "input should be an object" if fault["type"] == "model_type" else fault["msg"].lower()
        raise _Damage(line, f"{key} is {reprlib.repr(fault['input'])}, but {rule}") from None


def _read_rows(header: _Header, line: int, records: Iterator[tuple[int, Any]]) -> Profile:
    fields: dict[str, Any] = dict(header.model) | {"router_sample": tuple(header.model.router_sample)}
    model = ProfiledModel(**fields)
    layers, per_layer, per_token = model.shape
    lines: dict[int, int] = {}  # by expert, in the file's order
    ranked: list[float] = []
    for line, value in records:
        row = _checked(_Row, line, value)
        if row.layer >= layers or row.expert >= per_layer:
            raise _Damage(line, f"no such expert: layers go to {layers - 1}, and experts to {per_layer - 1}")
        if (number := row.layer * per_layer + row.expert) in lines:
            raise _Damage(line, f"this expert is on line {lines[number]} already")
        if ranked and row.probability > ranked[-1]:
            raise _Damage(line, f"probability {row.probability} is above the one before it, {ranked[-1]}")
        lines[number] = line
        ranked.append(row.probability)
    if len(lines) < layers * per_layer:
        layer, expert = divmod(next(n for n in range(layers * per_layer) if n not in lines), per_layer)
        raise _Damage(
            line,
            f"the file ends with {len(lines)} of {layers * per_layer} experts, "
            f"and lacks expert {expert} of layer {layer}",
        )
    order, probabilities = np.array(list(lines)), np.empty(len(lines))
    probabilities[order] = ranked
    for layer, total in enumerate(probabilities.reshape(layers, per_layer).sum(axis=1)):
        if abs(total - per_token) > _SUM_TOLERANCE:
            raise _Damage(
                min(lines[layer * per_layer + expert] for expert in range(per_layer)),
                f"the probabilities of layer {layer}, which start here, add up to {total:g}, not {per_token}",
            )
    return Profile(model, header.tokens, order, probabilities)
