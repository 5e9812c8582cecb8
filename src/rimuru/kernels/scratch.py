"""Activation memory that eager passes and CUDA graphs share, so that it is paid for once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rimuru.kernels.device_memory import DeviceMemory

_ALIGNMENT = 512


class Scratch:
    """Two stacks of tensors, from both ends of one allocation. What does not fit comes from torch."""

    def __init__(self, device: torch.device) -> None:
        self._storage = torch.empty(0, dtype=torch.uint8, device=device)
        self._used = self._kept = 0
        self._peak, self._holding = 0, False

    @property
    def nbytes(self) -> int:
        return self._storage.numel()

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Uninitialised, and valid until the enclosing `scope` ends."""
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += size + -size % _ALIGNMENT
        return self._view(start, size, dtype, shape)

    def keep(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Uninitialised, and valid until `drop_kept`."""
        size = math.prod(shape) * dtype.itemsize
        self._kept += size + -size % _ALIGNMENT
        return self._view(self.nbytes - self._kept, size, dtype, shape)

    def drop_kept(self) -> None:
        self._kept = 0

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self._used
        try:
            yield
        finally:
            if not self._holding:
                self._used = used

    @contextmanager
    def held(self) -> Iterator[None]:
        """For work on another stream: all that is taken inside stays so until the enclosing `scope` ends."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def reserve_peak(self, memory: DeviceMemory) -> None:
        """Makes room for the most that was ever taken at once. Call before any graph is captured."""
        self._storage = memory.take(self._peak, "activations")

    def _view(self, start: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        self._peak = max(self._peak, self._used + self._kept)
        if self._used + self._kept > self.nbytes:
            return torch.empty(shape, dtype=dtype, device=self._storage.device)
        return self._storage[start : start + size].view(dtype).view(shape)
