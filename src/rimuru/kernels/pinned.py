"""Host memory that the GPU can read in place.

Torch's own pinned allocator rounds sizes up to a power of two and is slow, so this maps and registers.
"""

import mmap
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import torch

from rimuru.errors import StartupError
from rimuru.utils.units import MIB, format_size

_HUGE_PAGE = 2 * MIB
_PORTABLE_AND_MAPPED = 3
_TRIAL_BYTES = 256 * MIB


class PinRefused(StartupError):
    """The driver, the locked-memory limit or, under WSL2, Windows allows no more."""


def _register(address: int, size: int) -> str | None:
    """CUDA's reason if it refuses."""
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)
    if int(status) == 0:
        return None
    # The runtime keeps the error, and the next kernel launch would report it as its own.
    with suppress(RuntimeError):
        torch.ones(1, device="cuda")
    return runtime.cudaGetErrorString(status)


class HostBuffer:
    """Zero at first. It takes RAM as it is written, or when it is pinned."""

    def __init__(self, nbytes: int) -> None:
        self._pinned = False
        try:
            mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise StartupError(
                f"cannot map {format_size(nbytes)} of host memory ({error.strerror}): "
                "raise `ulimit -v`, or lower --expert-offload-limit"
            ) from error
        # Both are only advice, and not every kernel takes it.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with suppress(AttributeError, OSError):
                mapping.madvise(getattr(mmap, advice))
        whole = torch.frombuffer(mapping, dtype=torch.uint8)  # keeps the mapping alive
        start = -whole.data_ptr() % _HUGE_PAGE
        self.bytes = whole[start : start + nbytes]

    def pin(self) -> None:
        if not len(self.bytes):
            return
        if reason := _register(self.bytes.data_ptr(), len(self.bytes)):
            raise PinRefused(
                f"CUDA could not pin {format_size(len(self.bytes))} of host memory ({reason}). Raise the "
                "locked-memory limit (`ulimit -l unlimited`, or `--ulimit memlock=-1` for a container)"
            )
        self._pinned = True

    def close(self) -> None:
        """Unpins. The memory goes once no tensor refers to it."""
        if self._pinned:
            self._pinned = False
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())

    def __del__(self) -> None:
        with suppress(Exception):  # CUDA may be gone at exit
            self.close()


@contextmanager
def pinning_up_to(nbytes: int) -> Iterator[int]:
    """Pins until CUDA refuses, and gives the bytes that it holds."""
    with ExitStack() as held:
        total = 0
        with suppress(PinRefused):
            while total < nbytes:
                size = min(_TRIAL_BYTES, nbytes - total)
                held.enter_context(closing(HostBuffer(size))).pin()
                total += size
        yield total
