"""Reads flags and their values."""

import argparse
import json
import re
from decimal import Decimal
from typing import Any

from rimuru.utils.units import parse_size

_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


class ExactParser(argparse.ArgumentParser):
    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """No abbreviations. `allow_abbrev=False` would still read llama.cpp's `-t 2` as `-tp 2`."""
        return []


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"this is not JSON ({error}): check the shell's quoting") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('give a JSON object, such as {"name": 1}')
    return value


class MergeObjects(argparse.Action):
    """Dotted forms give a JSON object key by key."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, spelling: Any = None) -> None:
        setattr(args, self.dest, _merged(getattr(args, self.dest, None), value))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def byte_size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def token_count(text: str) -> int | None:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768. `None` leaves the choice to the engine."""
    if text.lower() in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(\d{1,20})|(\d{1,9}(?:\.\d{1,3})?)([kKmM])", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text[:100]!r} is not a count: give one such as 8192, 32K or auto")
    return int(match[1] or Decimal(match[2]) * _MULTIPLES[match[3]])
