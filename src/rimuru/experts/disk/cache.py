"""Fills the device's empty slots, and then the store, from the disk: hottest first, in idle moments."""

from collections import deque

import numpy as np
from torch import Tensor

from rimuru.experts.cache import ClassSlots, ExpertCache
from rimuru.experts.disk.store import DiskStore
from rimuru.kernels.streams import upload

_PRIOR = 1e-3  # the highest score that the store gives an expert that is yet to be used


class DiskCache(ExpertCache):
    """Its fills wait for the device and for the disk."""

    store: DiskStore
    _unread: deque[np.ndarray] | None = None  # requests that will fill the store, once they are chosen

    def fill_empty(self, most_bytes: int | None = None) -> None:
        """Nobody waits for all of it, as at the start: the slots then fill when the engine rests."""
        if most_bytes is not None:
            super().fill_empty(min(most_bytes, self._request_size() * sum(self.layout.class_bytes)))

    def homes_of(self, experts: Tensor, chosen: Tensor) -> Tensor:
        numbers = experts.cpu().numpy()
        self.store.ask(numbers[chosen.cpu().numpy()])
        self.store.wait()
        return upload(self.store.homes[numbers], self.pool.device)

    def fill_store(self, most_bytes: int) -> bool:
        """With the best experts that the device lacks, once. Returns whether there is more to do."""
        if self._unread is None:
            size = min(max(most_bytes // max(self.layout.class_bytes), 1), self._request_size())
            parts = [
                part
                for each in zip(self.classes, self.store.pages, strict=True)
                for part in self._best(*each, size)
            ]
            self._unread = deque(sorted(parts, key=lambda part: -self.store.readers.scores[part[0]]))
        if self._unread:
            self.store.ask(self._unread.popleft())
            self.store.wait()
        return bool(self._unread)

    def _best(self, slots: ClassSlots, pages: int, size: int) -> list[np.ndarray]:
        """Scores them above what merely passed through the store, and gives them in parts of `size`."""
        scores, experts = (each.cpu().numpy() for each in slots.wanted(pages))
        experts = experts[scores >= 0]
        self.store.readers.scores[experts] += np.linspace(_PRIOR, 0, len(experts), endpoint=False)
        return [experts[first : first + size] for first in range(0, len(experts), size)]

    def _request_size(self) -> int:
        """That every class with experts in the store can take."""
        return min(each.tables.floor for each in self.classes if each.tables.floor)
