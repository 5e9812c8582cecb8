"""The stream lane: while one layer computes, DMA brings every missing expert of the next.

The loading buffers are the coldest slots of each page class, borrowed for the pass and left empty after it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rimuru.experts.cache import ClassSlots, ExpertCache
from rimuru.experts.runtime import ExpertRuntime, MoEContext
from rimuru.kernels.operands import Lane, Placement, Routing
from rimuru.kernels.streams import Marker, SideStream, staged, upload, upload_pages
from rimuru.memory.geometry import PAGE_UNIT


class _Loan(NamedTuple):
    """What a pass does with the slots of one class."""

    buffers: int  # which the class's layers take in turns
    borrowed: int  # slots
    occupants: np.ndarray  # by page, after the pass


class _Pass:
    """Arrays are by expert. Making one waits for the queued steps."""

    def __init__(self, cache: ExpertCache) -> None:
        cache.rank()
        self._layout = cache.layout
        self.pages = cache.table[: cache.layout.total].cpu().numpy().copy()  # when the expert's layer runs
        self.buffered = np.zeros(len(self.pages), dtype=bool)  # sent to a loading buffer
        absent = self.pages < 0
        # A rarer class may have slots for one layer alone. Its copies then wait, rather than the whole pass.
        loans = [
            self._lend(slots, 2) or (self._lend(slots, 1) if number else None)
            for number, slots in enumerate(cache.classes)
        ]
        self.loans, self.fits = [loan for loan in loans if loan], all(loans)
        self.adopted = absent & ~self.buffered & (self.pages >= 0)  # sent to an empty slot, where it stays

    def _lend(self, slots: ClassSlots, buffers: int) -> _Loan | None:
        """Places the class's experts, unless its slots cannot spare so many buffers."""
        tables, members = slots.tables, slots.members.reshape(self._layout.layers, self._layout.per_layer)
        coldest = tables.victims[: slots.count].cpu().numpy()
        occupants = tables.occupants.cpu().numpy().copy()
        wanted = slots.wanted(int((self.pages[slots.members] < 0).sum()))[1].cpu().numpy()
        empty = int((occupants == slots.empty).sum())

        # Borrowing slots makes more experts missing, which may call for larger buffers.
        size = 0
        while buffers * size <= slots.count:
            borrowed, spare = coldest[: buffers * size], coldest[buffers * size : empty][: len(wanted)]
            pages = np.append(self.pages, np.int32(-1))  # the last entry takes the writes of empty slots
            pages[occupants[borrowed]] = -1
            pages[wanted[: len(spare)]] = tables.address(spare)
            missing = (pages[:-1] < 0).reshape(members.shape) & members
            missing[self._layout.layers - self._layout.draft_layers :] = False
            if (needed := int(missing.sum(axis=1).max())) > size:
                size = needed
                continue
            turns = (members.any(axis=1).cumsum() - 1) % buffers  # by layer
            places = (turns[:, None] * size + missing.cumsum(axis=1) - 1)[missing]
            self.pages = pages[:-1]
            self.pages[missing.flatten()] = tables.address(borrowed[places])
            self.buffered |= missing.flatten()
            occupants[borrowed], occupants[spare] = slots.empty, wanted[: len(spare)]
            return _Loan(buffers, len(borrowed), occupants)
        return None


class StreamRuntime(ExpertRuntime):
    """`prepare` comes before `begin`. From then until `end`, nothing else may change the cache."""

    def __init__(self, context: MoEContext) -> None:
        super().__init__(context)
        self._copy_stream = SideStream(self._device)
        self._sent: list[tuple[Marker, Marker]] = []  # around each layer's copies
        self.left_empty = 0  # at least the slots that the prepared pass leaves empty

    @property
    def borrowed_bytes(self) -> int:
        return sum(slots.page_bytes * loan.borrowed for slots, loan in self._loans())

    @property
    def copy_times(self) -> list[tuple[Marker, Marker]]:
        return self._sent

    def prepare(self) -> bool:
        """Whether there is room for the buffers."""
        if (planned := _Pass(self._cache)).fits:
            self._pass = planned
            self.left_empty = sum(int((loan.occupants == slots.empty).sum()) for slots, loan in self._loans())
        return planned.fits

    def begin(self, tokens: int) -> None:
        sent = self._pass.adopted | self._pass.buffered
        lanes = np.where(sent, Lane.STREAM, Lane.RESIDENT).astype(np.int32)
        self._placement = Placement(upload(self._pass.pages, self._device), upload(lanes, self._device))
        self._sent, self._layers_served = [], 0
        self._send(0)

    def end(self) -> None:
        self._copy_stream.join()
        table = np.where(self._pass.buffered, np.int32(-1), self._pass.pages)
        self._cache.table[: len(table)].copy_(staged(table, self._device), non_blocking=True)
        for slots, loan in self._loans():
            slots.tables.occupants.copy_(staged(loan.occupants, self._device), non_blocking=True)
        self._cache.maybe_empty = self.left_empty

    def _serve(
        self, layer: int, x: Tensor, routing: Routing, outputs: Tensor
    ) -> tuple[Placement, Tensor | None]:
        placement = Placement(*(self._cache.of_layer(values, layer) for values in self._placement))
        if layer < self._layers_served:  # a later slice, for which nothing crosses the bus
            placement = placement._replace(lanes=self._all_resident)
        else:
            self._layers_served += 1
            if len(self._sent) == layer:
                self._send(layer)
            # The layers before are queued by now, so any buffer but this layer's has had its last reader.
            if layer + 1 < self._layout.layers and not self._shares_buffer_with_next(layer):
                self._send(layer + 1)
            self._sent[layer][1].hold_stream()
        self._multiply(layer, x, routing, placement, outputs, Lane.RESIDENT, Lane.STREAM)
        return placement, None

    def _loans(self) -> Iterator[tuple[ClassSlots, _Loan]]:
        return zip(self._cache.classes, self._pass.loans, strict=True)

    def _shares_buffer_with_next(self, layer: int) -> bool:
        own, following = self._layout.layer_classes[layer : layer + 2]
        return own == following and self._pass.loans[own].buffers == 1

    def _send(self, layer: int) -> None:
        experts, store = self._missing(layer), self._cache.store
        starts = PAGE_UNIT * self._pass.pages[experts].astype(np.int64)
        homes = PAGE_UNIT * store.homes[experts]
        nbytes = self._layout.class_bytes[self._layout.layer_classes[layer]]
        with self._copy_stream.fork():
            started = Marker(self._device)
            upload_pages(self._cache.pool.bytes, starts, store.buffer.bytes, homes, nbytes)
            self._sent.append((started, Marker(self._device)))

    def _missing(self, layer: int) -> np.ndarray:
        first = layer * self._layout.per_layer
        own = slice(first, first + self._layout.per_layer)
        return first + (self._pass.adopted[own] | self._pass.buffered[own]).nonzero()[0]
