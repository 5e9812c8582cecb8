"""Empties the device's memory and fills it again, with everything where it was.

The scheduler notices nothing. Experts in slots come back from the host store, and the rest from a copy in
RAM. Weights for which RAM has no room are read from the checkpoint again.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from rimuru.checkpoint.source import ModelSource, Weights
from rimuru.engine.sizing.budget import HOST_OVERHEAD
from rimuru.errors import RimuruError, SleepError, StartupError
from rimuru.experts.cache import ExpertCache
from rimuru.kernels.device import CardMemory
from rimuru.kernels.device_memory import ReleasableMemory
from rimuru.kernels.pinned import HostBuffer
from rimuru.kernels.streams import Marker
from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.utils.host_memory import available_host_memory
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceWeights:
    """The weights that have no copy in RAM while the engine is awake, and how to read them again."""

    source: ModelSource
    dense: Tensor  # bytes
    experts: dict[int, Tensor]  # the permanent ones' pages
    read_dense: Callable[[Weights], None]
    read_experts: Callable[[Weights, list[int]], None]

    @property
    def pieces(self) -> list[Tensor]:
        return [self.dense, *self.experts.values()]

    def read_last(self, checksums: list[int]) -> None:
        """One of `pieces` for each checksum, counted from the end."""
        pieces = self.pieces[-len(checksums) :]
        for piece in pieces:
            piece.zero_()  # as at the start, since padding is never written
        with closing(self.source.open()) as weights:
            if len(pieces) > len(self.experts):
                self.read_dense(weights)
            self.read_experts(weights, list(self.experts)[-len(pieces) :])
        if _checksums(pieces) != checksums:
            raise StartupError(
                f"the weights of {self.source.name} are not those that it started with: put the old files "
                "back, or restart to serve the new ones"
            )


@dataclass(frozen=True)
class _Saved:
    copies: list[tuple[Tensor, Tensor]]  # on the device, and in RAM
    checksums: list[int]  # of the weights that have no copy
    cached_bytes: int  # that torch's allocator gave back, and that steps will take again
    stack_bytes: int


class DeviceSleep:
    def __init__(
        self,
        memory: ReleasableMemory,
        weights: DeviceWeights,
        cache: ExpertCache,
        allocator: Allocator,
        card: CardMemory | None,
        most_ram: float,
    ) -> None:
        """`most_ram` is what the memory plan leaves for copies."""
        self._memory, self._weights, self._cache, self._allocator = memory, weights, cache, allocator
        self._card, self._most_ram = card, most_ram
        self._saved: _Saved | None = None

    @property
    def is_asleep(self) -> bool:
        return self._saved is not None

    def sleep(self, copies_weights: bool, owns_process: bool) -> bool:
        """Once no step is queued. Returns whether the pages of requests and prefixes will come back.

        Those have the first claim on RAM, since they cannot be read again.
        """
        began, kept = time.perf_counter(), list(self._memory.taken["tables"])
        room = min(self._most_ram, available_host_memory().available - HOST_OVERHEAD) - _size(kept)
        pages, weights = self._request_pages(), self._weights.pieces
        if keeps_pages := not pages or _size(pages) <= room:
            kept, room = kept + pages, room - _size(pages)
        else:
            logger.warning(
                "RAM has no room for %s of cached prefixes and open requests: they will be computed again",
                format_size(_size(pages)),
            )
        totals = accumulate(map(len, weights if copies_weights else ()))
        fitting = len(list(takewhile(lambda total: total <= room, totals)))
        kept, dropped = kept + weights[:fitting], weights[fitting:]
        copies, checksums = _copy_to_ram(kept), _checksums(dropped)
        self._cache.vacate()
        self._memory.release()
        cached_bytes = self._empty_torch_cache()
        stack_bytes = self._memory.release_stacks() if owns_process else 0
        self._saved = _Saved(copies, checksums, cached_bytes, stack_bytes)
        logger.info(
            "Asleep after %.2f s, with %s copied to RAM and %s to be read again.%s",
            time.perf_counter() - began,
            format_size(_size(kept)),
            format_size(_size(dropped)),
            self._still_held(),
        )
        return keeps_pages

    def wake_up(self) -> None:
        """After a `SleepError` it sleeps on, and has lost nothing."""
        assert self._saved is not None
        began = time.perf_counter()
        try:
            self._restore(self._saved)
        except (RimuruError, OSError, torch.OutOfMemoryError) as error:
            self._memory.release()
            self._empty_torch_cache()
            raise SleepError(f"The model cannot wake, and sleeps on: {self._explain(error)}") from None
        self._saved, restored = None, time.perf_counter()
        if self._cache.maybe_empty:
            self._cache.fill_empty()
        Marker(self._memory.device).wait()
        now = time.perf_counter()
        logger.info("Awake after %.2f s, of which %.2f s refilled the experts", now - began, now - restored)

    def _restore(self, saved: _Saved) -> None:
        self._memory.acquire()
        if self._card is not None and self._card.free() < saved.cached_bytes:
            raise torch.OutOfMemoryError  # now, and not in a step, which would end the engine
        for piece, copy in saved.copies:
            piece.copy_(copy)
        if saved.checksums:
            self._weights.read_last(saved.checksums)
            self._empty_torch_cache()

    def _request_pages(self) -> list[Tensor]:
        """The runs of huge pages in which requests or cached prefixes hold anything."""
        allocator, huge = self._allocator, self._allocator.geometry.huge_bytes
        held = np.zeros(allocator.huge_pages + 2, dtype=bool)  # with a free page at each end
        for kind in REQUEST_KINDS:
            held[1 + np.fromiter(allocator.held(kind), np.int64) * PAGE_UNIT // huge] = True
        edges = np.flatnonzero(np.diff(held)).reshape(-1, 2) * huge
        return [self._cache.pool.bytes[start:stop] for start, stop in edges.tolist()]

    def _empty_torch_cache(self) -> int:
        if self._card is None:
            return 0
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        return before - torch.cuda.memory_reserved()

    def _still_held(self) -> str:
        if self._card is None:
            return ""
        sizes = self._card.used(), torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
        return (
            " The GPU still holds {}: CUDA's context, kernels and graphs, and {} in torch's allocator "
            "({} of it in use)"
        ).format(*map(format_size, sizes))

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, torch.OutOfMemoryError):
            return str(error)
        assert self._saved is not None
        needed = sum(map(_size, self._memory.taken.values()))
        needed += self._saved.cached_bytes + self._saved.stack_bytes
        free = "too little" if self._card is None else format_size(self._card.free())
        return f"it needs {format_size(needed)} of GPU memory, and {free} is free. Stop what took its place"


def _size(pieces: list[Tensor]) -> int:
    return sum(map(len, pieces))


def _checksums(pieces: list[Tensor]) -> list[int]:
    return [int(piece.view(torch.int64).sum()) for piece in pieces]


def _copy_to_ram(pieces: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The RAM is not pinned, since the host store may have taken all that can be."""
    try:
        ram = HostBuffer(_size(pieces)).bytes
    except StartupError as error:
        raise SleepError(f"The model cannot sleep, and stays awake: {error}") from None
    ram.zero_()  # faults the pages in on every core, where the driver would use one
    copies = ram.split(list(map(len, pieces)))
    return [(piece, copy.copy_(piece)) for piece, copy in zip(pieces, copies, strict=True)]
