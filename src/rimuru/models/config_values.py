"""The values of a config.json, each checked as it is read."""

import reprlib
from collections.abc import Mapping
from typing import Any

from rimuru.errors import StartupError

_SMALLEST, _LARGEST = 1e-30, 1e30  # a scale outside these would not survive float32


class ConfigValues:
    """An absent key takes its default. A null is accepted only where the caller asks `is_set` first."""

    def __init__(self, config: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values = {**defaults, **config}

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def is_set(self, key: str) -> bool:
        return self.get(key) is not None

    def count(self, key: str, most: int, least: int = 1) -> int:
        value = self.get(key)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def scale(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not _SMALLEST <= value <= _LARGEST:
            raise self.invalid(key, f"a number from {_SMALLEST} to {_LARGEST}")
        return float(value)

    def switch(self, key: str) -> bool:
        value = self.get(key)
        if type(value) is not bool:
            raise self.invalid(key, "true or false")
        return value

    def mapping(self, key: str) -> dict[str, Any]:
        """Empty where the key is absent or null."""
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return value or {}

    def invalid(self, key: str, wanted: str) -> StartupError:
        found = reprlib.repr(self.get(key)) if self.is_set(key) else "missing or null"
        return StartupError(
            f"{key} in config.json is {found}, but must be {wanted}: "
            "correct the file, or use another checkpoint"
        )
