"""Reads the files that hold users' workloads, so that every error can name its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rimuru.errors import RimuruError
from rimuru.utils.units import GIB, format_size

MAX_FILE_BYTES = GIB

_SPACE = re.compile(r"[ \t\n]*")
_REPAIR = "repair it, or fetch the file again"


class DataFileError(RimuruError):
    """A dataset or a trace cannot be read."""


def damaged(path: Path, line: int, problem: str) -> DataFileError:
    return DataFileError(f"{path}, line {line}: {problem}")


def read_text(path: Path) -> str:
    """Every line ends in a line feed alone."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise DataFileError(f"Cannot read {path} ({error.strerror}): check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise DataFileError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}: give a part of it")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise damaged(path, line, "this is not Unicode text: unpack the file, or save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON array or of JSON Lines, each with its first line. Keys are in lower case."""
    decoder = json.JSONDecoder(object_pairs_hook=_lower_keys)
    at = _skip_space(text, 0)
    if in_array := text.startswith("[", at):
        at = _skip_space(text, at + 1)
    line, counted = 1, 0
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A record that is cut off shows only where the next one begins.
            start = f", in the record from line {line}" if error.lineno != line else ""
            problem = f"this is not JSON ({error.msg.removesuffix(' at')}{start}): {_REPAIR}"
            raise damaged(path, error.lineno, problem) from None
        except (ValueError, RecursionError) as error:
            raise damaged(path, line, f"this record cannot be read ({error}): {_REPAIR}") from None
        if not isinstance(record, dict):
            raise damaged(path, line, "a record must be a JSON object: check that this is the right file")
        yield line, record
        at = _skip_space(text, end)
        if in_array:
            if not text.startswith(",", at):
                break
            at = _skip_space(text, at + 1)
    if in_array and not text.startswith("]", at):
        problem = f"the list of records needs a comma or its closing bracket here: {_REPAIR}"
        raise damaged(path, text.count("\n", 0, at) + 1, problem)
    if in_array and (at := _skip_space(text, at + 1)) < len(text):
        problem = "more follows the list of records: join the lists, or remove the rest"
        raise damaged(path, text.count("\n", 0, at) + 1, problem)


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space is not None  # it matches nothing, too
    return space.end()


def _lower_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        if (name := key.strip().lower()) in record:
            raise ValueError(f"it has the key {name[:80]!r} twice")
        record[name] = value
    return record
