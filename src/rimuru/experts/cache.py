"""The table from expert to page. The host says which pages are slots; the device says what is in them.

Nothing here waits for the device, so all of it applies in stream order, between steps.
"""

import numpy as np
import torch
from torch import Tensor

from rimuru.experts.layout import ExpertLayout
from rimuru.experts.profiles.profile import Profile
from rimuru.experts.store import HostStore
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import CacheTables
from rimuru.kernels.streams import upload
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.pool.storage import Pool
from rimuru.scheduler.policy.costs import SCORE_DECAY

_PRIOR = 1e-3  # the highest score without a profile: enough to order the experts, and less than any use


class ExpertCache:
    def __init__(
        self,
        layout: ExpertLayout,
        store: HostStore,
        pool: Pool,
        floor: int,
        kernels: Kernels,
        profile: Profile | None = None,
    ) -> None:
        self.layout, self.store, self.pool, self._kernels = layout, store, pool, kernels
        self.empty, self._no_slot = layout.total, layout.total + 1  # the pseudo-experts of `CacheTables`
        self.slots = 0
        self.maybe_empty = 0  # at least the number of empty slots; steps fill them unseen

        scores = np.append(np.zeros(layout.total), [-1.0, np.inf]).astype(np.float32)
        order = layout.hot_order() if profile is None else profile.order
        scores[order] = np.linspace(_PRIOR, 0, layout.total, endpoint=False)
        if profile is not None:  # as if one stream had long been decoding
            scores[: layout.total] += profile.probabilities / (1 - SCORE_DECAY)
        pages, device = len(pool.bytes) // store.page_bytes, pool.device
        self.tables = CacheTables(
            table=torch.full((layout.total + 2,), -1, dtype=torch.int32, device=device),
            scores=upload(scores, device),
            homes=upload(store.homes, device),
            occupants=torch.full((pages,), self._no_slot, dtype=torch.int32, device=device),
            victims=torch.zeros(pages, dtype=torch.int64, device=device),
            victim_scores=torch.zeros(pages, dtype=torch.float32, device=device),
            cursor=torch.zeros(2, dtype=torch.int32, device=device),
            page_units=store.page_bytes // PAGE_UNIT,
            floor=floor,
        )

    @property
    def complete(self) -> bool:
        """Whether every expert is known to be on the device."""
        return self.slots >= len(self.store.experts) and self.maybe_empty == 0

    def of_layer(self, by_expert: Tensor, layer: int) -> Tensor:
        return by_expert[layer * self.layout.per_layer : (layer + 1) * self.layout.per_layer]

    def fix(self, experts: list[int], addresses: list[int]) -> None:
        """Records pages that hold these experts for good."""
        placed = upload(np.array(addresses, dtype=np.int32), self.pool.device)
        self.tables.table.index_copy_(0, upload(np.array(experts, dtype=np.int64), self.pool.device), placed)

    def age(self) -> None:
        self.tables.scores[: self.layout.total].mul_(SCORE_DECAY)

    def rank(self) -> None:
        """Orders the pages: empty slots, then slots from cold to hot, then the rest."""
        tables = self.tables
        by_page = tables.scores.index_select(0, tables.occupants)
        torch.sort(by_page, stable=True, out=(tables.victim_scores, tables.victims))
        tables.cursor[:1].zero_()

    def wanted(self, count: int) -> tuple[Tensor, Tensor]:
        """Scores and numbers of the best missing experts. A score is negative where none is left."""
        total = self.layout.total
        missing = (self.tables.table[:total] < 0) & (self.tables.homes >= 0)
        scores = torch.where(missing, self.tables.scores[:total], -1.0)
        best, experts = scores.sort(descending=True, stable=True)
        return best[:count], experts[:count]

    def grant(self, addresses: list[int]) -> None:
        self.tables.occupants.index_fill_(0, self._page_numbers(addresses), self.empty)
        self.maybe_empty += len(addresses)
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
        self._overwrite_coldest(leaving[order], hotter, self.pool.bytes, pages[order] * tables.page_units)

    def fill_empty(self, most: int) -> None:
        """Brings the best missing experts into up to `most` empty slots."""
        count = min(most, self.maybe_empty)
        self.maybe_empty -= count
        self.rank()
        scores, experts = self.wanted(count)
        fits = (scores >= 0) & (self.tables.victim_scores[:count] < 0)
        self._overwrite_coldest(experts, fits, self.store.buffer.bytes, self.tables.homes[experts].long())

    def _overwrite_coldest(self, experts: Tensor, chosen: Tensor, source: Tensor, addresses: Tensor) -> None:
        """`chosen` is true on a prefix. Entries that are not chosen write to the pseudo-expert instead."""
        tables = self.tables
        pages = tables.victims[: len(experts)]
        targets, evicted = pages * tables.page_units, tables.occupants[pages].long()
        copies = torch.cat((chosen.sum()[None], torch.stack((addresses, targets), dim=1).flatten()))
        self._kernels.copy_pages(source, self.pool.bytes, copies.int(), self.store.page_bytes)
        tables.table.index_fill_(0, torch.where(chosen, evicted, self.empty), -1)
        tables.table.index_copy_(0, torch.where(chosen, experts, self.empty), targets.int())
        tables.occupants.index_copy_(0, pages, torch.where(chosen, experts, evicted).int())

    def _page_numbers(self, addresses: list[int]) -> Tensor:
        return upload(np.array(addresses, dtype=np.int64) // self.tables.page_units, self.pool.device)

    def _count_slots(self, change: int) -> None:
        self.slots += change
        self.maybe_empty = min(self.maybe_empty, self.slots)
        self.tables.cursor[1:].fill_(self.slots)
