"""Reads that pass the page cache by, and how fast a disk gives them."""

import errno
import fcntl
import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rimuru.utils.units import MIB

BLOCK = 4096  # bytes. A direct read's offset, length and address are multiples of it

_PROBE_READ, _PROBE_THREADS, _PROBE_SECONDS = 2 * MIB, 16, 0.5


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def make_direct(descriptor: int) -> bool:
    """False if the file system has no direct I/O. Then it is told not to read ahead."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.preadv(descriptor, [mmap.mmap(-1, BLOCK)], 0)  # some take the flag, and refuse the reads
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return False
    return True


def drop_from_cache(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """By default, all of the file."""
    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def read_rate(path: Path) -> float:
    """Bytes a second, of direct reads as large as a small expert, several deep, from all over the file."""
    with path.open("rb", buffering=0) as file:
        if not make_direct(file.fileno()):
            drop_from_cache(file.fileno())
        offsets = list(range(0, os.fstat(file.fileno()).st_size, _PROBE_READ))
        random.shuffle(offsets)

        def read(own: list[int]) -> int:
            buffer, total = mmap.mmap(-1, _PROBE_READ, flags=mmap.MAP_PRIVATE), 0
            for offset in own:
                total += os.preadv(file.fileno(), [buffer], offset)
                drop_from_cache(file.fileno(), offset, _PROBE_READ)
                if time.perf_counter() > began + _PROBE_SECONDS:
                    break
            return total

        began = time.perf_counter()
        with ThreadPoolExecutor(_PROBE_THREADS) as readers:
            total = sum(readers.map(read, (offsets[n::_PROBE_THREADS] for n in range(_PROBE_THREADS))))
        return total / (time.perf_counter() - began)
