"""Validates JSON in a process of its own: a schema can make that endless, and the validator holds the GIL."""

import functools
import json
import math
import sys
from multiprocessing.connection import Connection
from typing import Any

import jsonschema_rs

from rimuru.text.structured.schema import Schema
from rimuru.text.worker_loop import serve


def _validator(text: str) -> Any:
    """Never cached: a hit's timing would tell one API key of another's schema."""
    compiled = functools.partial(jsonschema_rs.validator_for, validate_formats=False, offline=True)
    try:
        return compiled(json.loads(text))
    except ValueError:  # it mixes drafts, or has a slip where it does no harm, such as a title of null
        schema = Schema(json.loads(text), strict=False, param="", deadline=math.inf)
        return compiled(schema.standalone(schema.root))


def _fault(schema: str, text: str) -> str:
    try:
        # The end token's name may follow the value.
        _validator(schema).validate(json.JSONDecoder().raw_decode(text.lstrip())[0])
    except (ValueError, RecursionError) as error:
        return str(error).partition("\n")[0][-300:]
    return ""


def _answer(pairs: list[tuple[str, str]]) -> bytes:
    return next(filter(None, (_fault(*pair) for pair in pairs)), "").encode(errors="replace")


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), None, _answer)
