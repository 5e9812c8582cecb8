"""Activation memory that eager passes and CUDA graphs share, so that it is paid for once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rimuru.kernels.device_memory import DeviceMemory

_ALIGNMENT = 512


class Scratch:
    """A stack of tensors in one allocation. Whatever does not fit in it comes from torch's allocator."""

    def __init__(self, device: torch.device) -> None:
        self._storage = torch.empty(0, dtype=torch.uint8, device=device)
        self._used = 0
        self._peak = 0

    @property
    def nbytes(self) -> int:
        return self._storage.numel()

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Uninitialised, and valid until the enclosing `scope` ends."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += size + -size % _ALIGNMENT
        self._peak = max(self._peak, self._used)
        if self._used > self.nbytes:
            return torch.empty(shape, dtype=dtype, device=self._storage.device)
        return self._storage[start : start + size].view(dtype).view(shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self._used
        try:
            yield
        finally:
            self._used = used

    def reserve_peak(self, memory: DeviceMemory) -> None:
        """Makes room for the most that was ever taken at once. Call before any graph is captured."""
        self._storage = memory.take(self._peak, "activations")
