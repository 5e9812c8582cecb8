"""Recorded arrivals: Azure's CSV files and Mooncake's JSON Lines."""

import csv
import io
import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rimuru.records import BLOCK_TOKENS
from rimuru.utils.data_files import DataFileError, damaged, json_records, read_text

MAX_SPAN_DAYS = 31

_MAX_TOKENS = 1 << 20
_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_KEYS = ("timestamp", "input_length", "output_length")


@dataclass(frozen=True)
class Arrival:
    """A request to be sent."""

    seconds: float  # after the first
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # the prompt's, by name: equal names are equal text
    text: str | None = None  # the prompt, where it is known


def read_trace(path: Path) -> list[Arrival]:
    """In order of time. The format is told by the content."""
    text = read_text(path)
    read = _read_mooncake if re.match(r"\s*[{\[]", text) else _read_azure
    found = sorted(read(path, text), key=lambda entry: entry[1].seconds)
    if not found:
        raise DataFileError(f"{path} holds no requests: give an Azure or a Mooncake trace")
    (first_line, first), (last_line, last) = found[0], found[-1]
    if last.seconds - first.seconds > MAX_SPAN_DAYS * 86400:
        problem = (
            f"this time is more than {MAX_SPAN_DAYS} days after line {first_line}'s: correct one of them"
        )
        raise damaged(path, last_line, problem)
    return [replace(arrival, seconds=round(arrival.seconds - first.seconds, 6)) for _, arrival in found]


def _read_mooncake(path: Path, text: str) -> Iterator[tuple[int, Arrival]]:
    for line, record in json_records(path, text):
        try:
            yield line, _mooncake_arrival(record)
        except ValueError as error:
            raise damaged(path, line, str(error)) from None


def _mooncake_arrival(record: dict[str, Any]) -> Arrival:
    if absent := [key for key in _KEYS if key not in record]:
        raise ValueError(f'"{absent[0]}" is missing: a Mooncake record has {", ".join(_KEYS)}')
    time, blocks = record["timestamp"], record.get("hash_ids", [])
    if type(time) not in (int, float) or not 0 <= time < 1e15:
        raise ValueError(f"timestamp is {reprlib.repr(time)}: give a number of milliseconds, from 0")
    prompt, output = (_token_count(key, record[key]) for key in _KEYS[1:])
    needed = math.ceil(prompt / BLOCK_TOKENS)
    if not isinstance(blocks, list) or len(blocks) not in (0, needed) or set(map(type, blocks)) - {int}:
        raise ValueError(
            f"hash_ids is {reprlib.repr(blocks)}: give {needed} whole numbers, one for every "
            f"{BLOCK_TOKENS} tokens of the prompt, or leave it out"
        )
    return Arrival(time / 1000, prompt, output, tuple(blocks))


def _read_azure(path: Path, text: str) -> Iterator[tuple[int, Arrival]]:
    header = re.search(r".*\w.*", text)
    delimiter = max(",;\t", key=(header[0] if header else "").count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    try:
        if not (names := [name.lower() for name in next(rows, [])]):
            return
        if wrong := [column for column in _COLUMNS if names.count(column.lower()) != 1]:
            raise ValueError(
                f"the header needs one column {wrong[0]}: an Azure trace starts with {','.join(_COLUMNS)}"
            )
        places = [names.index(column.lower()) for column in _COLUMNS]
        origin = None
        for row in rows:
            if len(row) <= max(places) or any(row[len(names) :]):
                raise ValueError(
                    f"this row has {len(row)} values for {len(names)} columns: repair or remove it"
                )
            time, prompt, output = (row[place] for place in places)
            moment = _moment(time)
            origin = origin or moment
            counts = _token_count(_COLUMNS[1], prompt), _token_count(_COLUMNS[2], output)
            yield reader.line_num, Arrival((moment - origin).total_seconds(), *counts)
    except csv.Error as error:
        raise damaged(
            path, reader.line_num, f"this is not CSV ({error}): check the quotes up to here"
        ) from None
    except ValueError as error:
        raise damaged(path, reader.line_num, str(error)) from None


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    # A spreadsheet may drop the seconds, which would turn each minute's requests into one burst.
    if moment is None or not re.match(r".{11}\d\d:\d\d:\d\d", text):
        raise ValueError(f"TIMESTAMP is {reprlib.repr(text)}: write it like 2023-11-16 18:17:03.98")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _token_count(name: str, value: Any) -> int:
    # 1.000 is one token or a thousand, by the country.
    match = re.fullmatch(r"([0-9]{1,9})(\.00?)?", str(value))
    if match is None or not 1 <= int(match[1]) <= _MAX_TOKENS:
        raise ValueError(
            f"{name} is {reprlib.repr(value)}: give a count from 1 to {_MAX_TOKENS}, in digits alone"
        )
    return int(match[1])
