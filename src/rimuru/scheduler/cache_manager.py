"""Finds pages for requests among experts and cached prefixes, and hands back to experts what comes free."""

from array import array
from collections.abc import Iterable
from math import inf

from rimuru.memory.allocator import Allocator, Pages
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.prefix.entries import EntryStore
from rimuru.scheduler.request import Request
from rimuru.scheduler.slots import ExpertSlots
from rimuru.utils.units import GIB, MIB

MAX_MOVES = 256  # pages of one kind in one step, at about a microsecond each
MAX_SAVE_BYTES = 64 * MIB  # a step starts no save beyond these unless it needs the pages: about 1.3 ms

# Of the pool, what cached prefixes may keep from experts while nothing runs, and with no host tier.
_SHARE_AT_REST, _SHARE_WITHOUT_TIER = 0.02, 0.15
_MOST_SHARE = 0.5  # however much they are seen to save
_AMPLE_TIER_BYTES = 4 * GIB


def tier_shortfall(pool_bytes: int, tier_bytes: int) -> float:
    """From 0 for an ample host tier to 1 for none."""
    return max(1 - tier_bytes / min(_SHARE_WITHOUT_TIER * pool_bytes, _AMPLE_TIER_BYTES), 0.0)


def trusted_prefix_bytes(pool_bytes: int, tier_bytes: int) -> int:
    """What prefixes may keep from experts before any is reused, since the host tier would lose them."""
    return int(tier_shortfall(pool_bytes, tier_bytes) * _SHARE_WITHOUT_TIER * pool_bytes)


class CacheManager:
    """A request is served by prefixes beyond their quota first, then by experts, then by any prefix."""

    def __init__(self, allocator: Allocator, slots: ExpertSlots, store: EntryStore) -> None:
        self._allocator = allocator
        self._slots = slots
        self._store = store
        sizes = allocator.total_bytes, store.tier.allocator.total_bytes
        self.tier_shortfall, self._trusted_bytes = tier_shortfall(*sizes), trusted_prefix_bytes(*sizes)
        self._sheltered_bytes = 0
        self.set_quota(earned=0, trust=1, busy=False)
        self.is_scattered = False  # whether pages were refused that moving stragglers would have given

    def fits(self, kv: int, state_pages: int = 0) -> bool:
        """Whether there is room for so much more, once experts and cached prefixes have yielded."""
        store = self._store
        return self._room(kv - store.idle_kv, state_pages - store.idle_state_pages) >= self._slots.least

    def slots_beside(self, kv: int, state_pages: int) -> int:
        """What experts would keep beside so much more, and beside the cached prefixes within their quota."""
        beyond = max(self._store.idle_bytes - self._quota, 0) // self._slots.slot_bytes
        return max(min(self._room(kv, state_pages) + beyond, self._slots.most), self._slots.least)

    def request_bytes(self) -> int:
        """What the running requests hold, with each shared page once."""
        return self._store.size(*self._held()) - self._store.idle_bytes

    def set_quota(self, earned: float, trust: float, busy: bool) -> None:
        """Prefixes keep the bytes that they have `earned`, or else a part of those first trusted."""
        pool_bytes = self._allocator.total_bytes
        least = max(trust * self._trusted_bytes, 0 if busy else _SHARE_AT_REST * pool_bytes)
        self._earned_bytes = int(min(max(earned, least), _MOST_SHARE * pool_bytes))
        self._quota = max(self._earned_bytes, self._sheltered_bytes)

    def shelter(self, key: str) -> int:
        """KV pages that this key must leave to other keys' prefixes, which the host tier would lose."""
        if not (self._trusted_bytes and self._store.holders.are_several):
            return 0
        self._sheltered_bytes = min(self._store.idle_bytes_beside(key), self._trusted_bytes)
        self._quota = max(self._earned_bytes, self._sheltered_bytes)
        return -(-self._sheltered_bytes // self._allocator.geometry.kv_bytes)

    def take(self, kv: int, state_pages: int, plan: StepPlan) -> Pages | None:
        """Pages that fit. `None` if the free ones are too scattered: `tidy` then gathers them."""
        store, slots = self._store, self._slots
        while store.idle_bytes > self._quota and self._room(kv, state_pages) < len(slots.slots):
            store.evict(save=True)
        while self._room(kv, state_pages) < slots.least:
            store.evict(save=True)
        pages = slots.yield_pages(kv, state_pages, plan)
        self.is_scattered |= pages is None
        return pages

    def excess(self, more_state_pages: int = 0) -> int:
        """Bytes of cached prefixes that lie beyond their quota and that experts could use."""
        beyond = self._store.idle_bytes + more_state_pages * self._store.state_page_bytes - self._quota
        if beyond <= 0:
            return 0
        return max(0, min(beyond, (self._slots.most - self._room()) * self._slots.slot_bytes))

    def overflows_tier(self, more_state_pages: int) -> bool:
        """Whether the excess would take the place of most of what the host tier holds."""
        return self.excess(more_state_pages) > self._store.tier.allocator.total_bytes // 2

    def trim(self) -> None:
        """Evicts the excess, over several steps if it must be saved."""
        store, copied = self._store, 0
        goal = store.idle_bytes - self.excess()
        while store.idle_bytes > goal and copied < MAX_SAVE_BYTES:
            # The oldest of more than the tier holds would only be pushed out again by the rest.
            copied += store.evict(save=store.idle_bytes - goal <= store.tier.allocator.total_bytes)

    def wanted_slots(self, plan: StepPlan, busy: bool) -> int:
        return self._slots.wanted(len(self._slots.slots) + len(plan.revoked), *self._held(), busy)

    def tidy(self, wanted_slots: int, running: Iterable[Request], plan: StepPlan) -> None:
        """Moves stragglers, if they stand in the way of a request or of slots."""
        if plan.moves or plan.restores:
            return  # their pages must stay where they are
        allocator = self._allocator
        if self.is_scattered:
            plan.moves, self.is_scattered = allocator.move_stragglers(allocator.huge_pages, inf), False
        elif not plan.revoked and wanted_slots > len(self._slots.slots):
            plan.moves = allocator.move_stragglers(self._slots.lacking(wanted_slots), MAX_MOVES)
        if moved := dict(pair for pairs in plan.moves.values() for pair in pairs):
            self._store.repoint(moved)
            for request in running:
                request.pages = _repointed(request.pages, moved)
                request.state = request.state and _repointed(request.state, moved)

    def _held(self) -> tuple[int, int]:
        """KV pages and state pages."""
        return len(self._allocator.held("kv")), len(self._allocator.held("ssm"))

    def _room(self, more_kv: int = 0, more_state_pages: int = 0) -> int:
        kv, state_pages = self._held()
        return self._slots.room(kv + more_kv, state_pages + more_state_pages)


def _repointed(pages: "array[int]", moved: dict[int, int]) -> "array[int]":
    return pages if moved.keys().isdisjoint(pages) else array("i", map(moved.get, pages, pages))
