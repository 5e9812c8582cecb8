"""Who holds which page of the pool. Addresses are in `PAGE_UNIT`s."""

from collections.abc import Iterable, Set
from typing import Literal, NamedTuple

from rimuru.memory.geometry import PAGE_UNIT, Geometry
from rimuru.memory.levels import HugePages, SplitPages

RequestKind = Literal["ssm", "kv", "conv"]
Kind = RequestKind | int  # a number is a page class of experts
REQUEST_KINDS: tuple[RequestKind, ...] = ("kv", "ssm", "conv")


class Slot(NamedTuple):
    """A page for an expert."""

    page_class: int
    address: int


class Pages(NamedTuple):
    kv: list[int]
    ssm: list[int]
    conv: list[int]


class Allocator:
    """Pages are handed out from the bottom of the pool, or from the top with `highest_first`.

    A huge page holds one kind at a time. So experts can always yield whole huge pages, and a straggler only
    ever moves into a gap among its own kind, which no other move reads.
    """

    def __init__(self, geometry: Geometry, huge_pages: int, highest_first: bool = False) -> None:
        self.geometry = geometry
        self.huge_pages = huge_pages
        self.kinds: tuple[Kind, ...] = (*range(len(geometry.expert_bytes)), *REQUEST_KINDS)
        huge = geometry.huge_bytes // PAGE_UNIT
        self._huge = HugePages(huge, huge_pages, highest_first)
        self._levels = {
            kind: SplitPages(range(0, huge - size + 1, size), self._huge, highest_first)
            for kind in self.kinds
            if (size := self.page_bytes(kind) // PAGE_UNIT)
        }
        self._held: dict[Kind, set[int]] = {kind: set() for kind in self.kinds}

    @property
    def free_huge_pages(self) -> int:
        return self._huge.available

    @property
    def total_bytes(self) -> int:
        return self.huge_pages * self.geometry.huge_bytes

    def page_bytes(self, kind: Kind) -> int:
        geometry = self.geometry
        return geometry.expert_bytes[kind] if isinstance(kind, int) else getattr(geometry, f"{kind}_bytes")

    def held(self, kind: Kind) -> Set[int]:
        return self._held[kind]

    def held_bytes(self, kind: Kind) -> int:
        return len(self._held[kind]) * self.page_bytes(kind)

    def available(self, kind: Kind) -> int:
        """The most pages of this kind alone that could be taken now."""
        return self._levels[kind].available if self.page_bytes(kind) else 0

    def packed(self, kind: Kind, count: int) -> int:
        """The huge pages that `count` pages take when there are no gaps between them."""
        return count and -(-count // self._levels[kind].per_parent)

    def lacking(self, *, ssm: int = 0, kv: int = 0, conv: int = 0) -> int:
        """The huge pages that must come free before `allocate` gives these pages."""
        return max(0, sum(map(self._parents_needed, REQUEST_KINDS, (kv, ssm, conv))) - self._huge.available)

    def allocate(self, *, ssm: int = 0, kv: int = 0, conv: int = 0) -> Pages | None:
        """All of these pages, or `None` and no change."""
        if self.lacking(ssm=ssm, kv=kv, conv=conv):
            return None
        return Pages(*map(self.take, REQUEST_KINDS, (kv, ssm, conv)))

    def take(self, kind: Kind, count: int) -> list[int]:
        """So many must be `available`."""
        pages = self._levels[kind].take(count) if count else []
        self._held[kind].update(pages)
        return pages

    def free(self, kind: Kind, pages: Iterable[int]) -> None:
        held = self._held[kind]
        for page in pages:
            if page not in held:
                raise ValueError(f"No {kind} page is held at address {page}")
            held.remove(page)
            self._levels[kind].give(page)

    def move_stragglers(self, huge_pages: int, max_moves: float) -> dict[str, list[tuple[int, int]]]:
        """Frees up to `huge_pages` by moving requests' pages out, and returns the moves (from, to) by kind.

        No page appears twice. The caller copies the bytes, and re-points every holder of a moved page.
        A kind exceeds `max_moves` only where its first huge page alone needs more.
        """
        moves: dict[str, list[tuple[int, int]]] = {}
        goal = self._huge.available + huge_pages
        for kind, level in self._levels.items():
            if isinstance(kind, str) and (pairs := level.compact(goal - self._huge.available, max_moves)):
                moves[kind] = pairs
                self._held[kind].symmetric_difference_update(page for pair in pairs for page in pair)
        return moves

    def check(self) -> None:
        """Raises `AssertionError` unless every page is free or held once, and free pages are merged."""
        for kind, level in self._levels.items():
            level.check(self._held[kind])
        self._huge.check(page for level in self._levels.values() for page in level.parents)

    def _parents_needed(self, kind: Kind, count: int) -> int:
        if count == 0:
            return 0
        if count < 0 or kind not in self._levels:
            raise ValueError(f"Cannot allocate {count} {kind} pages with {self.geometry}")
        return self._levels[kind].parents_needed(count)
