"""Changes to a config.json that are given at start, as with `--hf-overrides`."""

import reprlib
from collections.abc import Iterator
from typing import Any

from rimuru.errors import StartupError
from rimuru.models.config_values import text_config

_MAX_DEPTH = 8
_MAX_SHOWN = 500  # characters


class Overridden(dict[str, Any]):
    """A config with changes merged in. It notes which of them `config[key]` has looked up."""

    def __init__(self, original: dict[str, Any], changes: dict[str, Any], depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise StartupError(f"--hf-overrides nests more than {_MAX_DEPTH} objects: give the config's keys")
        super().__init__(original | changes)
        self.given = frozenset(changes)
        self._unread = {key for key in changes if key not in original or original[key] != changes[key]}
        for key, value in changes.items():
            if isinstance(value, dict):
                below = original.get(key)
                self[key] = Overridden(below if isinstance(below, dict) else {}, value, depth + 1)

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def require_all_read(self) -> None:
        if idle := sorted(self._idle_keys()):
            raise StartupError(
                f"--hf-overrides sets {', '.join(map(repr, idle))[:_MAX_SHOWN]}, which would have no effect "
                "on this model: check spelling and nesting against its config.json, or leave that out"
            )

    def _idle_keys(self) -> Iterator[str]:
        for key, value in self.items():
            if key in self._unread:
                yield str(key)
            elif isinstance(value, Overridden):
                yield from (f"{key}.{inner}" for inner in value._idle_keys())


def apply_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> Overridden:
    """A key of the language model may be given at the top or in `text_config`, wherever `config` has it."""
    text = overrides.get("text_config", {}) if isinstance(overrides, dict) else None
    if not isinstance(text, dict):
        raise StartupError(
            f"--hf-overrides is {reprlib.repr(overrides)}: give a JSON object, in which any text_config "
            "is an object too"
        )
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    if twice := [key for key in text if key in outer and outer[key] != text[key]]:
        raise StartupError(
            f"--hf-overrides sets {reprlib.repr(twice[0])} both at the top and in text_config: give it once"
        )
    return Overridden(text_config(config), outer | text)
