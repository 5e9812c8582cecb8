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
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from rimuru.records import BLOCK_TOKENS
from rimuru.utils.data_files import DataFileError, Place, checked, damaged, json_records, read_text

MAX_SPAN_DAYS = 31

_MAX_TOKENS = 1 << 20
_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


def _digits(value: object) -> int:
    # 1.000 is one token or a thousand, by the country.
    if (match := re.fullmatch(r"([0-9]{1,9})(\.00?)?", str(value))) is None:
        raise ValueError(value)
    return int(match[1])


_Count = Annotated[
    int,
    BeforeValidator(_digits),
    Field(ge=1, le=_MAX_TOKENS, description=f"give a count from 1 to {_MAX_TOKENS}, in digits alone"),
]


class _Mooncake(BaseModel, strict=True):
    timestamp: float = Field(ge=0, lt=1e15, description="give a number of milliseconds, from 0")
    input_length: _Count
    output_length: _Count
    hash_ids: list[int] = Field(default_factory=list)


class _Azure(BaseModel):
    ContextTokens: _Count
    GeneratedTokens: _Count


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
    (first_place, first), (last_place, last) = found[0], found[-1]
    if last.seconds - first.seconds > MAX_SPAN_DAYS * 86400:
        problem = (
            f"this time is more than {MAX_SPAN_DAYS} days after that of {first_place}: correct one of them"
        )
        raise damaged(path, last_place, problem)
    return [replace(arrival, seconds=round(arrival.seconds - first.seconds, 6)) for _, arrival in found]


def _read_mooncake(path: Path, text: str) -> Iterator[tuple[Place, Arrival]]:
    for place, value in json_records(path, text):
        record = checked(_Mooncake, path, place, value)
        if len(record.hash_ids) not in (0, needed := math.ceil(record.input_length / BLOCK_TOKENS)):
            raise damaged(
                path,
                place,
                f"hash_ids is {reprlib.repr(record.hash_ids)}: give {needed} whole numbers, one for every "
                f"{BLOCK_TOKENS} tokens of the prompt, or leave it out",
            )
        blocks = tuple(record.hash_ids)
        yield place, Arrival(record.timestamp / 1000, record.input_length, record.output_length, blocks)


def _read_azure(path: Path, text: str) -> Iterator[tuple[Place, Arrival]]:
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
            record, line = (
                dict(zip(_COLUMNS, (row[place] for place in places), strict=True)),
                f"line {reader.line_num}",
            )
            moment, counts = _moment(record["TIMESTAMP"]), checked(_Azure, path, line, record)
            origin = origin or moment
            yield (
                line,
                Arrival((moment - origin).total_seconds(), counts.ContextTokens, counts.GeneratedTokens),
            )
    except csv.Error as error:
        raise damaged(
            path, f"line {reader.line_num}", f"this is not CSV ({error}): check the quotes up to here"
        ) from None
    except ValueError as error:
        raise damaged(path, f"line {reader.line_num}", str(error)) from None


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    # A spreadsheet may drop the seconds, which would turn each minute's requests into one burst.
    if moment is None or not re.match(r".{11}\d\d:\d\d:\d\d", text):
        raise ValueError(f"TIMESTAMP is {reprlib.repr(text)}: write it like 2023-11-16 18:17:03.98")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
