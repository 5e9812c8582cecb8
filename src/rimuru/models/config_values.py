"""The values of a config.json, each checked as it is read."""

import reprlib
from collections.abc import Mapping
from typing import Any

from rimuru.errors import StartupError

MAX_LAYERS = 512
MAX_HEADS = 1024
MAX_HEAD_SIZE = 256
MAX_WIDTH = 1 << 20
MAX_CONV_TAPS = 8

_SMALLEST, _LARGEST = 1e-30, 1e30  # a scale outside these would not survive float32


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config with the language model's keys at the top, if it nests them."""
    if "text_config" not in config:
        return config
    text = ConfigValues(config).mapping("text_config")
    outer = {key: value for key, value in config.items() if key != "text_config" and value is not None}
    binding = {key: outer[key] for key in ("model_type", "tie_word_embeddings") if key in outer}
    return text | outer | {key: value for key, value in text.items() if value is not None} | binding


class ConfigValues:
    """A key takes its value from the first of `sources` that has it, and is not looked up in the others.

    A null is accepted only where the caller asks `is_set` first.
    """

    def __init__(self, *sources: Mapping[str, Any]) -> None:
        self._sources = sources

    def under(self, *sources: Mapping[str, Any]) -> "ConfigValues":
        """These values, for the keys that `sources` lack."""
        return ConfigValues(*sources, *self._sources)

    def over(self, defaults: Mapping[str, Any]) -> "ConfigValues":
        return ConfigValues(*self._sources, defaults)

    def get(self, key: str) -> Any:
        return next((source[key] for source in self._sources if key in source), None)

    def is_set(self, key: str) -> bool:
        return self.get(key) is not None

    def count(self, key: str, most: int, least: int = 1) -> int:
        value = self.get(key)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def divisor(self, key: str, total: int, total_name: str) -> int:
        """A number of heads."""
        if total % self.count(key, MAX_HEADS):
            raise self.invalid(key, f"a divisor of {total_name} ({total})")
        return self.get(key)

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
        return {} if value is None else value

    def require(self, fixed: Mapping[str, Any]) -> None:
        """Each of those keys must be absent, or have that value."""
        for key, value in fixed.items():
            if self.get(key) not in (None, value):
                raise self.invalid(key, f"{value!r}, the only value supported")

    def invalid(self, key: str, wanted: str) -> StartupError:
        found = reprlib.repr(self.get(key)) if self.is_set(key) else "missing or null"
        return StartupError(
            f"{key} in config.json is {found}, but must be {wanted}: "
            "correct the file or --hf-overrides, or use another checkpoint"
        )
