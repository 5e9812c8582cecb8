"""Follows a download by the disk that it fills, which works alike in every version of the hub's client."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.utils import tqdm as hub_bar

from rimuru.utils.progress import tracking

_POLL_SECONDS = 0.5


class HiddenBar(hub_bar):
    """In the place of the client's own, which would be drawn into any log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@contextmanager
def tracking_download(blobs: Path, total_bytes: int) -> Iterator[None]:
    before, ended = _filled_bytes(blobs), threading.Event()
    with tracking("Downloading", total_bytes, "B") as advance:

        def follow() -> None:
            while not ended.wait(_POLL_SECONDS):
                advance(max(_filled_bytes(blobs) - before, 0))

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()


def _filled_bytes(folder: Path) -> int:
    """A file that is written out of order has holes."""
    filled = 0
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # a finished file gets another name
            status = path.stat()
            filled += min(status.st_size, 512 * status.st_blocks)
    return filled
