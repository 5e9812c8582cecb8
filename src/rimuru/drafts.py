"""Replaces a file in one move, so that a full disk or a kill leaves no half of the new one in its place."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A name to write to. That file replaces `path` if the block ends well, and is removed if not."""
    draft = path.parent / f".rimuru-{secrets.token_hex(8)}.tmp"
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
