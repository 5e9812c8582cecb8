"""Reads the files that hold users' workloads and settings, so that every error can name its place."""

import json
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rimuru.errors import RimuruError
from rimuru.utils.units import GIB, MIB, format_size

MAX_FILE_BYTES = GIB
MAX_SETTINGS_BYTES = MIB

Place = str  # such as "line 3"
Record = TypeVar("Record", bound=BaseModel)

_NOT_SPACE = re.compile(r"\S")
_REPAIR = "repair it, or fetch the file again"


class DataFileError(RimuruError):
    """A dataset, a trace or a file of settings cannot be read."""


def damaged(path: Path, place: Place, problem: str) -> DataFileError:
    return DataFileError(f"{path}, {place}: {problem}")


def read_text(path: Path, keeps_bad_bytes: bool = False) -> str:
    """Every line ends in a line feed alone. Bad bytes that are kept become lone surrogates."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise DataFileError(f"Cannot read {path} ({error.strerror}): check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise DataFileError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}: give a part of it")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape" if keeps_bad_bytes else "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise damaged(
            path, f"line {line}", "this is not Unicode text: unpack the file, or save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_settings(path: Path) -> str:
    """A pipe is refused, since it could not be read again."""
    with suppress(OSError):  # which `read_text` reports
        if path.stat().st_size > MAX_SETTINGS_BYTES or not path.is_file():
            limit = format_size(MAX_SETTINGS_BYTES)
            raise DataFileError(f"{path} is not a plain file of at most {limit}: check the path")
    return read_text(path)


def json_records(path: Path, text: str) -> Iterator[tuple[Place, dict[str, Any]]]:
    """The objects of JSON Lines or of a JSON list, each with its place. Keys are in lower case."""
    decoder = json.JSONDecoder(object_pairs_hook=_lower_keys)
    line, counted, end = 1, 0, 0
    while start := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A record that is cut off shows only where the next one begins.
            origin = f", in what begins on line {line}" if error.lineno != line else ""
            problem = f"this is not JSON ({error.msg.removesuffix(' at')}{origin}): {_REPAIR}"
            raise damaged(path, f"line {error.lineno}", problem) from None
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"line {line}", f"this cannot be read ({error}): {_REPAIR}") from None
        is_list = isinstance(value, list)
        for number, record in enumerate(value if is_list else [value], 1):
            place = f"record {number} of the list on line {line}" if is_list else f"line {line}"
            if not isinstance(record, dict):
                raise damaged(
                    path, place, "a record must be a JSON object: check that this is the right file"
                )
            yield place, record


def checked(kind: type[Record], path: Path, place: Place, record: dict[str, Any]) -> Record:
    """A field's description, where it has one, is the remedy."""
    try:
        return kind.model_validate(record)
    except ValidationError as error:
        fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    problem = "is missing" if fault["type"] == "missing" else f"is {reprlib.repr(fault['input'])}"
    remedy = kind.model_fields[str(fault["loc"][0])].description or fault["msg"].lower()
    raise damaged(path, place, f"{key} {problem}: {remedy}")


def _lower_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        if (name := key.strip().lower()) in record:
            raise ValueError(f"it has the key {name[:80]!r} twice")
        record[name] = value
    return record
