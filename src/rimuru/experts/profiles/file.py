"""Profiles on disk, as docs/profiles.md describes them. Every version ever written stays readable."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from rimuru.errors import StartupError
from rimuru.experts.profiles.profile import ROUTER_SAMPLES, Profile, ProfiledModel
from rimuru.utils.atomic import atomic_write, is_vacant
from rimuru.utils.data_files import DataFileError, Place, checked, damaged, json_records, read_text

FORMAT = "rimuru-expert-profile"
VERSION = 1
_SUM_TOLERANCE = 0.005  # of a layer's probabilities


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


class _Version(_Record):
    version: int = Field(ge=1)


class _Header(_Record):
    tokens: int = Field(ge=1, lt=1 << 63)
    model: _Model


class _Row(_Record):
    layer: int = Field(ge=0)
    expert: int = Field(ge=0)
    probability: float = Field(ge=0, le=1)


def read_profile(path: Path) -> Profile:
    try:
        records = json_records(path, read_text(path))
        place, first = next(records, ("line 1", {}))
        if first.get("format") != FORMAT:
            raise damaged(path, place, f'a profile begins with an object whose "format" is "{FORMAT}"')
        if (version := checked(_Version, path, place, first).version) > VERSION:
            raise StartupError(
                f"{path} is a profile of version {reprlib.repr(version)}, and this release reads up to "
                f"{VERSION}: upgrade Rimuru, or record it again with `rimuru profile`"
            )
        return _read_rows(path, checked(_Header, path, place, first), place, records)
    except DataFileError as error:
        raise StartupError(f"{error}. Use an intact profile, or record one with `rimuru profile`") from None


def write_profile(path: Path, profile: Profile) -> None:
    """A reader finds the old file or the new one, whenever this is cut short."""
    header = {"format": FORMAT, "version": VERSION, "tokens": profile.tokens, "model": asdict(profile.model)}
    lines = [json.dumps(header)]
    for number in profile.order.tolist():
        layer, expert = divmod(number, profile.model.experts_per_layer)
        probability = profile.probabilities[number]
        lines.append(f'{{"layer": {layer}, "expert": {expert}, "probability": {probability:.6f}}}')
    try:
        atomic_write(path, ("\n".join(lines) + "\n").encode())
    except OSError as error:
        raise _unwritable(path, error) from None


def read_replaceable(path: Path) -> Profile | None:
    """What saving to `path` would replace. Only a whole profile, or an empty file, ever is."""
    try:
        if is_vacant(path):
            return None
    except OSError as error:
        raise _unwritable(path, error) from None
    refusal = f"{path} exists and is not a profile that can be read: remove it, or give another file's name"
    if not path.is_file():
        raise StartupError(refusal)
    try:
        return read_profile(path)
    except StartupError as error:
        raise StartupError(f"{refusal}. {error}") from None


def _unwritable(path: Path, error: OSError) -> StartupError:
    return StartupError(
        f"{path} cannot be written ({error.strerror}): check that its folder exists, is writable and has room"
    )


def _read_rows(path: Path, header: _Header, place: Place, records: Iterator[tuple[Place, Any]]) -> Profile:
    fields: dict[str, Any] = dict(header.model) | {"router_sample": tuple(header.model.router_sample)}
    model = ProfiledModel(**fields)
    layers, per_layer, per_token = model.shape
    places: dict[int, Place] = {}  # by expert, in the file's order
    ranked: list[float] = []
    for place, value in records:
        row = checked(_Row, path, place, value)
        if row.layer >= layers or row.expert >= per_layer:
            raise damaged(
                path, place, f"no such expert: layers go to {layers - 1}, and experts to {per_layer - 1}"
            )
        if (number := row.layer * per_layer + row.expert) in places:
            raise damaged(path, place, f"this expert is on {places[number]} already")
        if ranked and row.probability > ranked[-1]:
            raise damaged(
                path, place, f"probability {row.probability} is above the one before it, {ranked[-1]}"
            )
        places[number] = place
        ranked.append(row.probability)
    if len(places) < layers * per_layer:
        layer, expert = divmod(next(n for n in range(layers * per_layer) if n not in places), per_layer)
        raise damaged(
            path,
            place,
            f"the file ends with {len(places)} of {layers * per_layer} experts, "
            f"and lacks expert {expert} of layer {layer}",
        )
    order, probabilities = np.array(list(places)), np.empty(len(places))
    probabilities[order] = ranked
    for layer, total in enumerate(probabilities.reshape(layers, per_layer).sum(axis=1)):
        if abs(total - per_token) > _SUM_TOLERANCE:
            raise damaged(
                path,
                next(place for number, place in places.items() if number // per_layer == layer),
                f"the probabilities of layer {layer}, which start here, add up to {total:g}, not {per_token}",
            )
    return Profile(model, header.tokens, order, probabilities)
