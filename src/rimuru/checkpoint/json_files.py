"""A checkpoint's JSON, read with errors that name the file."""

import json
import os
from pathlib import Path
from typing import Any

from rimuru.checkpoint.faults import damaged, unreadable
from rimuru.utils.units import MIB, format_size

MAX_JSON_BYTES = 128 * MIB


def parse_object(text: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)  # given bytes, it recognises a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"holds invalid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, "holds JSON that is not an object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    try:
        if not os.path.lexists(path):
            return {}
        if not path.is_file():
            raise damaged(path, "is a broken link, or not a plain file")
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise damaged(path, f"is {format_size(size)}, over the limit of {format_size(MAX_JSON_BYTES)}")
        return parse_object(path.read_bytes(), path)
    except OSError as error:
        raise unreadable(path, error) from None
