"""A file of one rank's experts as ready pages, so that reading one needs no conversion.

The first block is the file's key. Every expert's page follows in order, padded to whole blocks.
"""

import hashlib
import logging
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rimuru.errors import StartupError
from rimuru.experts.layout import ExpertLayout
from rimuru.kernels.native.disk import StoredFile
from rimuru.quant.pieces import Change, Conversion, PageRows, StoredPiece
from rimuru.utils.atomic import atomic_write
from rimuru.utils.direct_io import BLOCK, drop_from_cache, make_direct, whole_blocks
from rimuru.utils.progress import tracking
from rimuru.utils.units import GIB, MIB, format_size

logger = logging.getLogger(__name__)

VERSION = 1  # of this file, and of the bytes that any codec lays out
_BATCH_BYTES = 256 * MIB  # converted at a time
_SPARE_BYTES = GIB  # that must stay free on the disk

# Fills these experts' pages, which start as zeros.
ReadExperts = Callable[[dict[int, Tensor]], None]


class Repack:
    def __init__(self, folder: Path, layout: ExpertLayout, model: str, place: object, stamp: object) -> None:
        """`place` says which files and which rank's slice, and `stamp` which state of those files.

        So a checkpoint that changes replaces its file, and another format or rank count gets its own.
        """
        self._layout = layout
        name = hashlib.sha256(repr((place, layout.per_layer, layout.pages)).encode()).hexdigest()[:16]
        title = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:30]
        self.path = folder / f"{title}-{name}.experts"
        key = f"Rimuru experts {VERSION} {name} {hashlib.sha256(repr(stamp).encode()).hexdigest()}\n"
        self._key = key.encode().ljust(BLOCK, b"\0")
        sizes = [whole_blocks(layout.page_bytes(expert)) for expert in range(layout.total)]
        self._offsets = np.cumsum([BLOCK, *sizes], dtype=np.int64)

    @property
    def nbytes(self) -> int:
        return int(self._offsets[-1])

    def open(self, read: ReadExperts, resources: ExitStack) -> StoredFile | None:
        """`None` unless the file is there, is whole, and gives what the checkpoint does for a few experts."""
        with ExitStack() as opened:
            try:
                descriptor = opened.enter_context(self.path.open("rb", buffering=0)).fileno()
                status = os.fstat(descriptor)
                self._require_direct(descriptor)
                if status.st_size != self.nbytes or not self._agrees(descriptor, read):
                    return None
            except FileNotFoundError:
                return None
            except OSError as error:
                raise self._refusal("cannot be read", error) from None
            drop_from_cache(descriptor)
            resources.enter_context(opened.pop_all())
        return StoredFile(descriptor, status.st_size, status.st_mtime_ns)

    def pieces(self) -> Iterator[list[StoredPiece]]:
        for start, end in pairwise(self._offsets.tolist()):
            blocks = Conversion(Change.READY, PageRows(0, BLOCK), (end - start) // BLOCK, BLOCK, BLOCK)
            yield [StoredPiece(self.path, start, blocks)]

    def make_room(self, needed: int) -> None:
        """Removes any outdated file. `needed` is the bytes of all that are about to be written here."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.path.parent) as trial:
                self._require_direct(trial.fileno())
            self.path.unlink(missing_ok=True)
            free = shutil.disk_usage(self.path.parent).free
        except OSError as error:
            raise self._refusal("cannot be written", error) from None
        if free < needed + _SPARE_BYTES:
            raise StartupError(
                f"--repack-dir is {self.path.parent}, where {format_size(free)} is free, but the experts "
                f"take {format_size(needed)} and {format_size(_SPARE_BYTES)} must stay free: make room, use "
                "another folder, or leave the flag out"
            )

    def write(self, read: ReadExperts) -> None:
        logger.info("Repacking the experts once, into %s (%s)", self.path, format_size(self.nbytes))
        try:
            atomic_write(self.path, self._contents(read), uncached=True)
        except OSError as error:
            raise self._refusal("cannot be written", error) from None

    def _contents(self, read: ReadExperts) -> Iterator[bytes | bytearray]:
        yield self._key
        total, step = self._layout.total, max(_BATCH_BYTES // max(self._layout.class_bytes), 1)
        with tracking("Repacking experts", total) as advance:
            for first in range(0, total, step):
                yield self._converted(range(first, min(first + step, total)), read)
                advance(first + step)

    def _converted(self, experts: range, read: ReadExperts) -> bytearray:
        starts = self._offsets[experts.start : experts.stop + 1] - self._offsets[experts.start]
        octets = torch.frombuffer(pages := bytearray(starts[-1]), dtype=torch.uint8)
        read(
            {
                each: octets[at:][: self._layout.page_bytes(each)]
                for each, at in zip(experts, starts, strict=False)
            }
        )
        return pages

    def _agrees(self, descriptor: int, read: ReadExperts) -> bool:
        """In the key, and in the last expert of each class."""

        def holds(offset: int, expected: bytes | bytearray) -> bool:
            with mmap.mmap(-1, len(expected)) as stored:
                return os.preadv(descriptor, [stored], offset) == len(expected) and stored[:] == expected

        lasts = {number: expert for expert, number in enumerate(self._layout.expert_classes.tolist())}
        return holds(0, self._key) and all(
            holds(int(self._offsets[expert]), self._converted(range(expert, expert + 1), read))
            for expert in lasts.values()
        )

    def _require_direct(self, descriptor: int) -> None:
        if not make_direct(descriptor):
            raise StartupError(
                f"--repack-dir is {self.path.parent}, whose file system has no direct I/O: use a folder on a "
                "local SSD, or leave the flag out"
            )

    def _refusal(self, what: str, error: OSError) -> StartupError:
        return StartupError(
            f"{self.path} {what} ({error.strerror}): check that --repack-dir is a folder of yours on a disk "
            "with room, or leave the flag out"
        )
