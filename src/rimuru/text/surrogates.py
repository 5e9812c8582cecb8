"""Half a character, which a client leaves when it cuts a text by UTF-16 length, reads as U+FFFD."""

import re
from typing import Any

from pydantic_core import from_json

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_ESCAPE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def mended(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_json(data: bytes | bytearray) -> Any:
    """Raises `ValueError`. Unlike the standard library's parser, this one refuses runaway nesting."""
    if _LONE_ESCAPE.search(data) or b"\\\\u" in data:
        # With literal backslashes spelt otherwise, each backslash that is left begins an escape.
        data = _LONE_ESCAPE.sub(rb"\\ufffd", bytes(data).replace(b"\\\\", b"\\u005c"))
    return from_json(data, allow_inf_nan=False)
