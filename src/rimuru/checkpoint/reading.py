"""Reads stored bytes into tensors.

Files are read and never mapped, so their pages stay in the page cache and out of this process.
"""

import mmap
import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rimuru.checkpoint.faults import damaged, unreadable
from rimuru.errors import StartupError
from rimuru.kernels.native.disk import StoredFile
from rimuru.utils.direct_io import BLOCK, drop_from_cache, make_direct, whole_blocks
from rimuru.utils.units import MIB

# As stored and as converted, a piece takes at most 16 MiB. It is no smaller than the widest row allowed.
PIECE_VALUES = 1 << 21
_DIRECT_BYTES = 4 * MIB  # in one direct read


class OpenFiles:
    """Reads share no position, so threads need no lock."""

    def __init__(self, paths: Iterable[Path]) -> None:
        with ExitStack() as stack:
            self._files = {}
            self.stamps: dict[Path, tuple[int, int]] = {}  # each file's size and last change, when opened
            for path in set(paths):
                try:
                    self._files[path] = stack.enter_context(path.open("rb", buffering=0))
                    self.stamps[path] = self._stamp(path)
                except OSError as error:
                    raise unreadable(path, error) from None
            self.close = stack.pop_all().close
        self.bytes_read = 0  # since `read_directly`
        self._direct: dict[Path, bool] = {}
        self._own, self._counting = threading.local(), threading.Lock()

    def read_directly(self) -> bool:
        """From now on, reads leave nothing in the page cache, and fail if their file has changed.

        False if a file system has no direct I/O, so that reads must pass through the cache and drop it.
        """
        for path, file in self._files.items():
            try:
                self._direct[path] = make_direct(file.fileno())
            except OSError as error:
                raise unreadable(path, error) from None
        return all(self._direct.values())

    def described(self) -> dict[Path, StoredFile]:
        """For native threads, after `read_directly`."""
        return {
            path: StoredFile(file.fileno(), *self.stamps[path], self._direct[path])
            for path, file in self._files.items()
        }

    def fill(self, path: Path, offset: int, out: Tensor, tensor: str) -> None:
        unfilled = out.view(-1).view(torch.uint8).numpy().data
        while unfilled:  # one call may read less than it is asked for, and never more than 2 GiB
            try:
                if self._direct:
                    count = self._read_direct(path, offset, unfilled)
                else:
                    count = os.preadv(self._files[path].fileno(), [unfilled], offset)
            except OSError as error:
                raise unreadable(path, error) from None
            if count == 0:
                raise damaged(path, f"was truncated while {tensor!r} was being read")
            offset, unfilled = offset + count, unfilled[count:]

    def _read_direct(self, path: Path, offset: int, out: memoryview) -> int:
        """The whole blocks around some of `out`, by way of the thread's own aligned buffer."""
        if not hasattr(self._own, "buffer"):
            self._own.buffer = np.frombuffer(mmap.mmap(-1, _DIRECT_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        descriptor, lead = self._files[path].fileno(), offset % BLOCK
        blocks = self._own.buffer[: whole_blocks(lead + len(out))]
        count = os.preadv(descriptor, [blocks], offset - lead)
        # A write stamps the file before it changes any byte, so an unchanged stamp now proves the read.
        if self._stamp(path) != self.stamps[path]:
            raise StartupError(f"{path} was changed while it was in use: restart, to serve it as it is now")
        if not self._direct[path]:
            drop_from_cache(descriptor, offset - lead, len(blocks))
        with self._counting:
            self.bytes_read += count
        wanted = blocks[lead:count][: len(out)]
        np.frombuffer(out, np.uint8)[: len(wanted)] = wanted  # NumPy's copy lets other threads run
        return len(wanted)

    def _stamp(self, path: Path) -> tuple[int, int]:
        status = os.fstat(self._files[path].fileno())
        return status.st_size, status.st_mtime_ns


def converted(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = values.to(dtype).contiguous()
    if dtype == torch.float16 != values.dtype and any(bound.isinf() for bound in result.aminmax()):
        raise beyond_float16(float(values.abs().max()), name)
    return result


def beyond_float16(magnitude: float, name: str) -> StartupError:
    return StartupError(
        f"{name!r} gives a value of magnitude {magnitude:g}, and float16 ends at "
        f"{torch.finfo(torch.float16).max:g}: use --dtype bfloat16 or float32"
    )
