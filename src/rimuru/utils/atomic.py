"""Replaces a file in one move, so that a full disk or a kill leaves no half of the new one in its place."""

import glob
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from rimuru.utils.direct_io import drop_from_cache


def is_vacant(path: Path) -> bool:
    """Whether writing `path` would replace nothing, or only an empty file.

    Raises the `OSError` that writing it would, so ask before the work whose result goes there.
    """
    tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def atomic_write(path: Path, data: bytes | Iterable[bytes | bytearray], uncached: bool = False) -> None:
    """An existing file keeps its mode, and a link stays a link.

    If `uncached`, the page cache holds no more than one piece of `data` at a time.
    """
    path = Path(os.path.realpath(path))
    prefix = f".{path.name[:50]}.rimuru-"
    for leftover in path.parent.glob(f"{glob.escape(prefix)}*.tmp"):
        leftover.unlink(missing_ok=True)
    temporary = path.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
    try:
        descriptor, is_named = _create(temporary)
        with open(descriptor, "wb") as file:
            if path.exists():
                os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
            for piece in [data] if isinstance(data, bytes) else data:
                file.write(piece)
                if uncached:
                    file.flush()
                    os.fdatasync(descriptor)
                    drop_from_cache(descriptor)
            file.flush()
            os.fsync(descriptor)
            if not is_named:
                # Giving any descriptor makes Python call linkat, which alone follows this link.
                os.link(f"/proc/self/fd/{descriptor}", temporary, src_dir_fd=descriptor)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _create(temporary: Path) -> tuple[int, bool]:
    """A file with no name leaves nothing behind if we are killed. Not every file system has those."""
    try:
        return os.open(temporary.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
    except (AttributeError, OSError):
        return os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), True
