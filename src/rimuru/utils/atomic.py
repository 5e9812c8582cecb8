"""Replaces a file in one move, so that a full disk or a kill leaves no half of the new one in its place."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A name to write to. That file replaces `path` if the block ends well, and is removed if not."""
    temporary = path.parent / f".rimuru-{secrets.token_hex(8)}.tmp"
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
