"""Keeps a log that cannot be written, as on a full disk, from ending the server."""

import sys
from contextlib import suppress
from typing import Any, TextIO


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def forgive_log_errors() -> None:
    """`logging` does so itself, but progress bars, starting a process and exiting do not."""
    sys.stderr = _Forgiving(sys.stderr)
