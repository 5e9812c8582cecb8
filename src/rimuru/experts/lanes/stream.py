"""The stream lane: while one layer computes, DMA brings every missing expert of the next.

The two loading buffers are the coldest slots, borrowed for the pass and left empty after it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rimuru.experts.cache import ExpertCache
from rimuru.experts.runtime import Lanes, MoEContext
from rimuru.kernels.operands import Lane, Placement, Routing
from rimuru.kernels.streams import Marker, SideStream, staged, upload


@dataclass(frozen=True)
class _Pass:
    """Arrays are by expert, but for `occupants`."""

    pages: np.ndarray  # where each expert is when its layer runs
    adopted: np.ndarray  # sent straight to an empty slot, where it stays
    buffered: np.ndarray  # sent to a loading buffer
    occupants: np.ndarray  # by page, after the pass
    borrowed: int  # slots


def _plan_pass(cache: ExpertCache) -> _Pass | None:
    """Waits for the queued steps. Gives `None` if the slots cannot spare two buffers."""
    cache.rank()
    layout, tables = cache.layout, cache.tables
    coldest = tables.victims[: cache.slots].cpu().numpy()
    occupants = tables.occupants.cpu().numpy().copy()
    table = tables.table[: layout.total].cpu().numpy()
    wanted = cache.wanted(int((table < 0).sum()))[1].cpu().numpy()
    empty = int((occupants == cache.empty).sum())

    # Borrowing slots makes more experts missing, which may call for larger buffers.
    size = 0
    while 2 * size <= cache.slots:
        borrowed, spare = coldest[: 2 * size], coldest[2 * size : empty][: len(wanted)]
        pages = np.append(table, np.int32(-1))  # the last entry takes the writes of empty slots
        pages[occupants[borrowed]] = -1
        pages[wanted[: len(spare)]] = spare * tables.page_units
        pages = pages[:-1]
        missing = (pages < 0).reshape(layout.layers, layout.per_layer)
        if (needed := int(missing.sum(axis=1).max())) > size:
            size = needed
            continue
        layers, _ = missing.nonzero()
        places = layers % 2 * size + missing.cumsum(axis=1)[missing] - 1
        buffered = missing.flatten()
        pages[buffered] = borrowed[places] * tables.page_units
        occupants[borrowed], occupants[spare] = cache.empty, wanted[: len(spare)]
        return _Pass(pages, (table < 0) & ~buffered, buffered, occupants, len(borrowed))
    return None


class StreamLanes(Lanes):
    """`prepare` comes before `begin`. From then until `end`, nothing else may change the cache."""

    def __init__(self, context: MoEContext) -> None:
        super().__init__(context)
        self._copy_stream = SideStream(self._device)
        self._sent: list[tuple[Marker, Marker]] = []  # around each layer's copies
        self.left_empty = 0  # at least the slots that the prepared pass leaves empty

    @property
    def borrowed(self) -> int:
        return self._pass.borrowed

    @property
    def copy_times(self) -> list[tuple[Marker, Marker]]:
        return self._sent

    def prepare(self) -> bool:
        """Whether there is room for the two buffers."""
        planned = _plan_pass(self._cache)
        if planned is not None:
            self._pass, self.left_empty = planned, int((planned.occupants == self._cache.empty).sum())
        return planned is not None

    def begin(self, tokens: int) -> None:
        sent = self._pass.adopted | self._pass.buffered
        lanes = np.where(sent, Lane.STREAM, Lane.RESIDENT).astype(np.int32)
        self._placement = Placement(upload(self._pass.pages, self._device), upload(lanes, self._device))
        self._sent, self._layers_served = [], 0
        self._send(0)

    def end(self) -> None:
        self._copy_stream.join()
        planned, cache = self._pass, self._cache
        table = np.where(planned.buffered, np.int32(-1), planned.pages)
        cache.tables.table[: len(table)].copy_(staged(table, self._device), non_blocking=True)
        cache.tables.occupants.copy_(staged(planned.occupants, self._device), non_blocking=True)
        cache.maybe_empty = self.left_empty

    def _serve(
        self, layer: int, x: Tensor, routing: Routing, outputs: Tensor
    ) -> tuple[Placement, Tensor | None]:
        placement = Placement(*(self._cache.of_layer(values, layer) for values in self._placement))
        if layer < self._layers_served:  # a later slice, for which nothing crosses the bus
            placement = placement._replace(lanes=self._all_resident)
        else:
            self._layers_served += 1
            # The layer before is queued by now, and it was the last reader of the next layer's buffer.
            if layer + 1 < self._layout.layers:
                self._send(layer + 1)
            self._sent[layer][1].hold_stream()
        self._multiply(x, routing, placement, outputs, Lane.RESIDENT, Lane.STREAM)
        return placement, None

    def _send(self, layer: int) -> None:
        with self._copy_stream.fork():
            started = Marker(self._device)
            for expert in self._missing(layer):
                page = self._cache.pool.expert_page(int(self._pass.pages[expert]))
                page.copy_(self._cache.store.page(expert), non_blocking=True)
            self._sent.append((started, Marker(self._device)))

    def _missing(self, layer: int) -> Iterator[int]:
        first = layer * self._layout.per_layer
        for sent in (self._pass.adopted, self._pass.buffered):
            yield from (first + sent[first : first + self._layout.per_layer].nonzero()[0]).tolist()
