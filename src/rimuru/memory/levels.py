"""The allocator's levels: huge pages, and the pages of each kind that are cut from them."""

from collections.abc import Iterable
from heapq import heappop, heappush


def require(condition: bool, claim: str) -> None:
    """An assertion that `python -O` keeps."""
    if not condition:
        raise AssertionError(f"Broken invariant: {claim}")


class HugePages:
    """The whole pool, handed out from one end. Pages that were never used cost nothing to track."""

    def __init__(self, size: int, count: int, highest_first: bool) -> None:
        self.size = size
        self._addresses = range(0, size * count, size)[:: -1 if highest_first else 1]
        self._touched = 0  # pages from this rank on have never been taken
        self._returned: list[int] = []  # a heap of ranks

    @property
    def available(self) -> int:
        return len(self._addresses) - self._touched + len(self._returned)

    def take(self, count: int) -> list[int]:
        ranks = [heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        fresh = range(self._touched, self._touched + count - len(ranks))
        self._touched = fresh.stop
        return [self._addresses[rank] for rank in (*ranks, *fresh)]

    def give(self, page: int) -> None:
        heappush(self._returned, self._addresses.index(page))

    def check(self, held: Iterable[int]) -> None:
        pages = [*held, *(self._addresses[rank] for rank in self._returned)]
        require(sorted(pages) == sorted(self._addresses[: self._touched]), "a huge page is held once or free")


class SplitPages:
    """Pages at these offsets in huge pages, which go back as soon as all their children are free."""

    def __init__(self, offsets: Iterable[int], above: HugePages, highest_first: bool) -> None:
        self._offsets = sorted(offsets, reverse=not highest_first)
        self._above = above
        self.per_parent = len(self._offsets)
        self._holes: dict[int, list[int]] = {}  # each parent's free children, the next to go last
        self._hole_count = 0
        self._open: dict[int, dict[int, None]] = {}  # parents that have holes, by how many; no empty group

    @property
    def parents(self) -> Iterable[int]:
        return self._holes.keys()

    @property
    def available(self) -> int:
        return self._hole_count + self._above.available * self.per_parent

    def parents_needed(self, count: int) -> int:
        return max(0, -((self._hole_count - count) // self.per_parent))

    def take(self, count: int) -> list[int]:
        """Fills the fullest parent first, so that the emptier ones can drain. `count` must be available."""
        pages: list[int] = []
        while len(pages) < count:
            if not self._open and (whole := (count - len(pages)) // self.per_parent):
                pages += self._take_whole(whole)
                continue
            parent = self._close(min(self._open)) if self._open else self._split()
            holes = self._holes[parent]
            taken = min(count - len(pages), len(holes))
            pages += [holes.pop() for _ in range(taken)]
            self._hole_count -= taken
            self._reopen(parent)
        return pages

    def give(self, page: int) -> None:
        parent = page - page % self._above.size
        holes = self._holes[parent]
        if holes:
            self._close(len(holes), parent)
        holes.append(page)
        self._hole_count += 1
        if len(holes) == self.per_parent:
            self._merge(parent)
        else:
            self._reopen(parent)

    def compact(self, parents: int, max_moves: float) -> list[tuple[int, int]]:
        """Empties up to `parents` of the emptiest parents into the fullest, and returns the moves.

        The first is emptied even if that takes more than `max_moves`, or it would stay for ever.
        """
        stragglers: list[int] = []
        for _ in range(min(parents, self._hole_count // self.per_parent)):
            most_holes = max(self._open)
            if stragglers and len(stragglers) + self.per_parent - most_holes > max_moves:
                break
            parent = self._close(most_holes)
            holes = set(self._holes[parent])
            stragglers += [page for page in self._children(parent) if page not in holes]
            self._merge(parent)
        # The parents that stay have holes enough, so no page is both a source and a destination.
        return list(zip(stragglers, self.take(len(stragglers)), strict=True))

    def check(self, held: Iterable[int]) -> None:
        holes = [page for pages in self._holes.values() for page in pages]
        children = [page for parent in self._holes for page in self._children(parent)]
        require(sorted([*held, *holes]) == sorted(children), "a split page is held once or free")
        require(len(holes) == self._hole_count, "free pages are counted")
        groups: dict[int, dict[int, None]] = {}
        for parent, pages in self._holes.items():
            require(len(pages) < self.per_parent, "a parent whose children are all free is merged")
            if pages:
                groups.setdefault(len(pages), {})[parent] = None
        require(groups == self._open, "parents are grouped by their free children")

    def _children(self, parent: int) -> list[int]:
        return [parent + offset for offset in self._offsets]

    def _take_whole(self, count: int) -> list[int]:
        """All the children of so many new parents."""
        parents, offsets = self._above.take(count), self._offsets[::-1]
        self._holes.update({parent: [] for parent in parents})
        return [parent + offset for parent in parents for offset in offsets]

    def _split(self) -> int:
        (parent,) = self._above.take(1)
        self._holes[parent] = self._children(parent)
        self._hole_count += self.per_parent
        return parent

    def _merge(self, parent: int) -> None:
        self._hole_count -= len(self._holes.pop(parent))
        self._above.give(parent)

    def _close(self, holes: int, parent: int | None = None) -> int:
        """Takes `parent`, or any parent with that many holes, out of the open ones."""
        group = self._open[holes]
        if parent is None:
            parent, _ = group.popitem()
        else:
            del group[parent]
        if not group:
            del self._open[holes]
        return parent

    def _reopen(self, parent: int) -> None:
        if holes := len(self._holes[parent]):
            self._open.setdefault(holes, {})[parent] = None
