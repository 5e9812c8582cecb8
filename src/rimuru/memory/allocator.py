"""Who holds which page of the pool. Addresses are in `PAGE_UNIT`s."""

from collections.abc import Iterable, KeysView
from typing import Literal, NamedTuple

from rimuru.memory.geometry import PAGE_UNIT, Geometry
from rimuru.memory.levels import HugePages, SplitPages, require

Kind = Literal["expert", "ssm", "kv", "conv"]
KINDS: tuple[Kind, ...] = ("expert", "ssm", "kv", "conv")


class Pages(NamedTuple):
    expert: list[int]
    ssm: list[int]
    kv: list[int]
    conv: list[int]


class Allocator:
    """Pages are handed out from the bottom of the pool, or from the top with `highest_first`."""

    def __init__(self, geometry: Geometry, huge_pages: int, highest_first: bool = False) -> None:
        self.geometry = geometry
        self.huge_pages = huge_pages
        self._huge = HugePages(geometry.huge_bytes // PAGE_UNIT, huge_pages, highest_first)
        experts = SplitPages(geometry.expert_bytes // PAGE_UNIT, self._huge, highest_first)
        self._levels: dict[Kind, SplitPages] = {"expert": experts}
        optional: tuple[tuple[Kind, int, HugePages | SplitPages], ...] = (
            ("ssm", geometry.ssm_bytes, self._huge),
            ("kv", geometry.kv_bytes, experts),
            ("conv", geometry.conv_bytes, experts),
        )
        for kind, size, above in optional:
            if size:
                self._levels[kind] = SplitPages(size // PAGE_UNIT, above, highest_first)
        self._references: dict[Kind, dict[int, int]] = {kind: {} for kind in KINDS}

    @property
    def total_bytes(self) -> int:
        return self.huge_pages * self.geometry.huge_bytes

    def held(self, kind: Kind) -> KeysView[int]:
        return self._references[kind].keys()

    def held_bytes(self, kind: Kind) -> int:
        pages = len(self.held(kind))
        return pages and pages * self._levels[kind].size * PAGE_UNIT

    def available(self, kind: Kind) -> int:
        """The most pages of this kind alone that `allocate` would give now."""
        return self._levels[kind].available if kind in self._levels else 0

    def allocate(self, *, expert: int = 0, ssm: int = 0, kv: int = 0, conv: int = 0) -> Pages | None:
        """All of these pages, or `None` and no change."""
        expert_pages = expert + self._parents_needed("kv", kv) + self._parents_needed("conv", conv)
        huge_pages = self._parents_needed("expert", expert_pages) + self._parents_needed("ssm", ssm)
        if huge_pages > self._huge.available:
            return None
        return Pages(*map(self._take, KINDS, (expert, ssm, kv, conv)))

    def share(self, kv_pages: Iterable[int]) -> None:
        """Adds a reference to each KV page, which then takes one more `free`."""
        for page in kv_pages:
            self._references["kv"][page] = self._count_references("kv", page) + 1

    def free(self, kind: Kind, pages: Iterable[int]) -> None:
        references = self._references[kind]
        for page in pages:
            if self._count_references(kind, page) > 1:
                references[page] -= 1
            else:
                del references[page]
                self._levels[kind].give(page)

    def move_stragglers(self, expert_pages: int, max_moves: int) -> list[tuple[int, int]]:
        """Frees up to `expert_pages` by moving KV pages out of them, and returns the moves (from, to).

        No page appears twice. The caller copies the bytes, and re-points every holder of a moved page.
        `max_moves` is exceeded only where the first expert page alone needs more.
        """
        moves = self._levels["kv"].compact(expert_pages, max_moves)
        references = self._references["kv"]
        for source, destination in moves:
            references[destination] = references.pop(source)
        return moves

    def check(self) -> None:
        """Raises `AssertionError` unless every page is free or held once, and free pages are merged."""
        for kind, level in self._levels.items():
            split = self._parents("kv", "conv") if kind == "expert" else []
            level.check([*self.held(kind), *split])
            require(all(count > 0 for count in self._references[kind].values()), "a held page has a holder")
        self._huge.check(self._parents("expert", "ssm"))

    def _parents(self, *kinds: Kind) -> list[int]:
        return [page for kind in kinds if kind in self._levels for page in self._levels[kind].parents]

    def _parents_needed(self, kind: Kind, count: int) -> int:
        if count == 0:
            return 0
        if count < 0 or kind not in self._levels:
            raise ValueError(f"Cannot allocate {count} {kind} pages with {self.geometry}")
        return self._levels[kind].parents_needed(count)

    def _take(self, kind: Kind, count: int) -> list[int]:
        pages = self._levels[kind].take(count) if count else []
        self._references[kind].update(dict.fromkeys(pages, 1))
        return pages

    def _count_references(self, kind: Kind, page: int) -> int:
        if page not in self._references[kind]:
            raise ValueError(f"No {kind} page is held at address {page}")
        return self._references[kind][page]
