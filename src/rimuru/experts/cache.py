"""The table from expert to page. The host says which pages are slots; the device says what is in them.

Nothing here waits for the device, so all of it applies in stream order, between steps.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rimuru.experts.layout import ExpertLayout
from rimuru.experts.profiles.profile import Profile
from rimuru.experts.store import HostStore
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import CacheTables
from rimuru.kernels.streams import upload
from rimuru.memory.allocator import Slot
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.pool.storage import Pool
from rimuru.scheduler.policy.costs import SCORE_DECAY

_PRIOR = 1e-3  # the highest score without a profile: enough to order the experts, and less than any use


class ExpertCache:
    """`table`, `scores` and `homes` are those of `CacheTables`, which all page classes share."""

    def __init__(
        self,
        layout: ExpertLayout,
        store: HostStore,
        pool: Pool,
        kernels: Kernels,
        profile: Profile | None = None,
    ) -> None:
        self.layout, self.store, self.pool = layout, store, pool
        self.maybe_empty = 0  # at least the number of empty slots in any class; steps fill them unseen

        scores = np.append(np.zeros(layout.total), [-1.0, np.inf]).astype(np.float32)
        order = layout.hot_order() if profile is None else profile.order
        scores[order] = np.linspace(_PRIOR, 0, layout.total, endpoint=False)
        if profile is not None:  # as if one stream had long been decoding
            scores[: layout.total] += profile.probabilities / (1 - SCORE_DECAY)
        self.table = torch.full((layout.total + 2,), -1, dtype=torch.int32, device=pool.device)
        self.scores, self.homes = upload(scores, pool.device), upload(store.homes, pool.device)
        self.classes = [ClassSlots(self, number, kernels) for number in range(len(layout.classes))]

    @property
    def slots(self) -> int:
        return sum(each.count for each in self.classes)

    @property
    def complete(self) -> bool:
        """Whether every expert is known to be on the device."""
        return self.slots >= len(self.store.experts) and self.maybe_empty == 0

    def of_layer(self, by_expert: Tensor, layer: int) -> Tensor:
        return by_expert[layer * self.layout.per_layer : (layer + 1) * self.layout.per_layer]

    def page(self, expert: int, address: int) -> Tensor:
        """Where `expert` would lie in the pool."""
        start = address * PAGE_UNIT
        return self.pool.bytes[start : start + self.layout.page_bytes(expert)]

    def fix(self, pages: Sequence[Slot]) -> dict[int, Tensor]:
        """Gives `pages` to the permanent experts for good. Returns each one's bytes, to be filled."""
        experts = sorted(self.store.permanent, key=self.layout.expert_classes.__getitem__)
        placed = {expert: page.address for expert, page in zip(experts, sorted(pages), strict=True)}
        addresses = upload(np.array(list(placed.values()), dtype=np.int32), self.pool.device)
        self.table.index_copy_(0, upload(np.array(experts, dtype=np.int64), self.pool.device), addresses)
        return {expert: self.page(expert, address) for expert, address in placed.items()}

    def age(self) -> None:
        self.scores[: self.layout.total].mul_(SCORE_DECAY)

    def rank(self) -> None:
        for each in self.classes:
            each.rank()

    def grant(self, slots: Sequence[Slot]) -> None:
        for each, addresses in self._by_class(slots):
            each.grant(addresses)
        self.maybe_empty = min(self.maybe_empty + len(slots), self.slots)

    def revoke(self, slots: Sequence[Slot]) -> None:
        for each, addresses in self._by_class(slots):
            each.revoke(addresses)
        self.maybe_empty = min(self.maybe_empty, self.slots)

    def vacate(self) -> None:
        """Empties every slot. The scores stay, so `fill_empty` brings the same experts back, or better."""
        for each in self.classes:
            each.vacate()
        self.maybe_empty = self.slots

    def fill_empty(self, most_bytes: int | None = None) -> None:
        """Brings the best missing experts into empty slots: at least one of each class, if it has any."""
        count = self.maybe_empty
        if most_bytes is not None:
            count = min(max(most_bytes // sum(self.layout.class_bytes), 1), count)
        self.maybe_empty -= count
        for each in self.classes:
            each.fill_empty(min(count, each.count), self.homes_of)

    def homes_of(self, experts: Tensor, chosen: Tensor) -> Tensor:
        """Addresses in the store, from which those of `experts` that are `chosen` may be copied next."""
        return self.homes[experts]

    def _by_class(self, slots: Sequence[Slot]) -> Iterator[tuple["ClassSlots", list[int]]]:
        for number, each in enumerate(self.classes):
            if addresses := [slot.address for slot in slots if slot.page_class == number]:
                yield each, addresses


class ClassSlots:
    """The slots of one page class. An expert only ever takes the place of another of its class."""

    def __init__(self, cache: ExpertCache, page_class: int, kernels: Kernels) -> None:
        layout, pool, device = cache.layout, cache.pool, cache.pool.device
        self._pool, self._store, self._kernels = pool, cache.store, kernels
        self.empty, self._no_slot = layout.total, layout.total + 1  # the pseudo-experts of `CacheTables`
        self.count, self.page_bytes = 0, layout.class_bytes[page_class]
        self.members = (layout.expert_classes == page_class) & (cache.store.homes >= 0)  # by expert
        self._members = upload(self.members, device)
        huge_bytes = pool.geometry.huge_bytes
        per_huge, tail_bytes = divmod(huge_bytes, self.page_bytes)
        pages = len(pool.bytes) // huge_bytes * per_huge
        self.tables = CacheTables(
            table=cache.table,
            scores=cache.scores,
            homes=cache.homes,
            occupants=torch.full((pages,), self._no_slot, dtype=torch.int32, device=device),
            victims=torch.zeros(pages, dtype=torch.int64, device=device),
            victim_scores=torch.zeros(pages, dtype=torch.float32, device=device),
            cursor=torch.zeros(2, dtype=torch.int32, device=device),
            page_units=self.page_bytes // PAGE_UNIT,
            per_huge=per_huge,
            tail_units=tail_bytes // PAGE_UNIT,
            floor=int(self.members.reshape(layout.layers, -1).sum(axis=1).max()),
        )

    def rank(self) -> None:
        """Orders the pages: empty slots, then slots from cold to hot, then the rest."""
        tables = self.tables
        by_page = tables.scores.index_select(0, tables.occupants)
        torch.sort(by_page, stable=True, out=(tables.victim_scores, tables.victims))
        tables.cursor[:1].zero_()

    def wanted(self, count: int) -> tuple[Tensor, Tensor]:
        """Scores and numbers of the best missing experts. A score is negative where none is left."""
        total = len(self.members)
        missing = (self.tables.table[:total] < 0) & self._members
        scores = torch.where(missing, self.tables.scores[:total], -1.0)
        best, experts = scores.sort(descending=True, stable=True)
        return best[:count], experts[:count]

    def grant(self, addresses: list[int]) -> None:
        self.tables.occupants.index_fill_(0, self._page_numbers(addresses), self.empty)
        self._count_slots(len(addresses))

    def revoke(self, addresses: list[int]) -> None:
        """Each occupant moves over a colder expert, or is dropped if there is none."""
        tables, pages = self.tables, self._page_numbers(addresses)
        leaving = tables.occupants[pages].long()
        tables.occupants.index_fill_(0, pages, self._no_slot)
        tables.table.index_fill_(0, leaving, -1)
        self._count_slots(-len(addresses))
        self.rank()
        scores, order = tables.scores[leaving].sort(descending=True, stable=True)
        hotter = scores > tables.victim_scores[: len(pages)]
        self._overwrite_coldest(leaving[order], hotter, self._pool.bytes, tables.address(pages[order]))

    def vacate(self) -> None:
        occupants = self.tables.occupants
        self.tables.table.index_fill_(0, occupants.long(), -1)
        occupants.masked_fill_(occupants != self._no_slot, self.empty)

    def fill_empty(self, count: int, homes_of: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.rank()
        scores, experts = self.wanted(count)
        fits = (scores >= 0) & (self.tables.victim_scores[:count] < 0)
        self._overwrite_coldest(experts, fits, self._store.buffer.bytes, homes_of(experts, fits))

    def _overwrite_coldest(self, experts: Tensor, chosen: Tensor, source: Tensor, addresses: Tensor) -> None:
        """`chosen` is true on a prefix. Entries that are not chosen write to the pseudo-expert instead."""
        tables = self.tables
        pages = tables.victims[: len(experts)]
        targets, evicted = tables.address(pages), tables.occupants[pages].long()
        copies = torch.cat((chosen.sum()[None], torch.stack((addresses, targets), dim=1).flatten()))
        self._kernels.copy_pages(source, self._pool.bytes, copies, self.page_bytes)
        tables.table.index_fill_(0, torch.where(chosen, evicted, self.empty), -1)
        tables.table.index_copy_(0, torch.where(chosen, experts, self.empty), targets.int())
        tables.occupants.index_copy_(0, pages, torch.where(chosen, experts, evicted).int())

    def _page_numbers(self, addresses: list[int]) -> Tensor:
        huge, within = np.divmod(
            np.array(addresses, dtype=np.int64), self._pool.geometry.huge_bytes // PAGE_UNIT
        )
        return upload(huge * self.tables.per_huge + within // self.tables.page_units, self._pool.device)

    def _count_slots(self, change: int) -> None:
        self.count += change
        self.tables.cursor[1:].fill_(self.count)
