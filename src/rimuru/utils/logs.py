"""The log of every process: one format, and no failure if it cannot be written, as on a full disk."""

import logging
import sys
from contextlib import suppress
from typing import Any, TextIO


class _Forgiving:
    """Drops what cannot be written, as `logging` does and progress bars, spawning and exiting do not."""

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


def log_to_stderr(rank: int | None = None) -> None:
    if sys.stderr is not None and not isinstance(sys.stderr, _Forgiving):  # None if it was closed
        sys.stderr = _Forgiving(sys.stderr)
    origin = f"Rank {rank}: " if rank else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {origin}%(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("rimuru").setLevel(logging.INFO)
