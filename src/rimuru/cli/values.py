"""Reads flags and their values."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from rimuru.utils.units import parse_count, parse_size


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


def file_path(text: str) -> Path:
    """No shell expands the `~` in `--flag=~/file`, or in a file of settings."""
    return Path(os.path.expanduser(text))


def byte_size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def token_count(text: str) -> int | None:
    try:
        return parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
