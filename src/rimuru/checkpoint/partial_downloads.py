"""Clears away what a download leaves in the hub's cache when its process is killed."""

import logging
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from rimuru.checkpoint.cached_folders import cache_folder
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)

ORIGIN = "origin.txt"  # in a folder that was made from a model's files: the path of the folder that has those

_LOCK_SECONDS = 0.2  # a killed process may need a moment to let go


def discard_partial_downloads(folder: Path) -> None:
    """`folder` is CACHE/REPO/snapshots/COMMIT, or was made from one. A running download is left alone.

    The hub's client names each attempt's file anew, so it never resumes or removes an earlier one.
    """
    if (origin := folder / ORIGIN).is_file() and folder.parent == cache_folder():
        folder = Path(origin.read_text("utf-8"))
    repo = folder.parent.parent
    if folder.parent.name != "snapshots" or not repo.name.startswith("models--"):
        return
    freed = 0
    for partial in repo.glob("blobs/*.*.incomplete"):
        lock = repo.parent / ".locks" / repo.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=_LOCK_SECONDS):  # a time-out is an `OSError` too
            size = partial.stat().st_size
            partial.unlink()
            freed += size
    if freed:
        logger.info("Removed %s of unfinished downloads from %s", format_size(freed), repo)
