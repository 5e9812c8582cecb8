"""Whose cached prefixes make way, so that one caller's flood flushes its own and not another's."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from rimuru.sampling import Origin

MAX_HOLDERS = 256  # further users and batches count as their key
STALE_STEPS = 1 << 16  # unused for so long, a holder's prefixes go before all others
_MAX_RUN = 64  # entries that go before the choice is made again
_LARGE_PART = 4  # a holder with one part in this many of its key's entries pays for that key

_Entry = TypeVar("_Entry")


class Holder(Generic[_Entry]):
    """The entries that one origin was the last to use. Each queue has the oldest first."""

    def __init__(self, key: str = "") -> None:
        self.key = key
        self.idle: OrderedDict[_Entry, None] = OrderedDict()  # in the pool, and not pinned
        self.idle_state_pages = 0  # among those
        # Those whose host copy may be dropped: first the others, then the awaited ones.
        self.saved: tuple[OrderedDict[_Entry, None], ...] = OrderedDict(), OrderedDict()
        self.last_used = 0  # a step


class Holders(Generic[_Entry]):
    """The key with most entries pays. Within it a large holder does, or else the least recently used.

    In the pool, a key's count includes `running_pages(key)`.
    """

    def __init__(self, running_pages: Callable[[str], int]) -> None:
        self.step = 0
        self.are_several = False  # or have ever been
        self._running_pages = running_pages
        self._by_origin: WeakValueDictionary[Origin, Holder[_Entry]] = WeakValueDictionary()
        self._idle: OrderedDict[_Entry, None] = OrderedDict()  # the queues that were last chosen
        self._saved = self._idle
        self._idle_run = self._saved_run = 0  # what is left of their runs

    def __iter__(self) -> Iterator[Holder[_Entry]]:
        return self._by_origin.values()

    def of(self, origin: Origin) -> Holder[_Entry]:
        """It lasts for as long as a request or an entry refers to it."""
        if (holder := self._by_origin.get(origin)) is None:
            if len(self._by_origin) >= MAX_HOLDERS:
                origin = Origin(origin.key)
            holder = self._by_origin.setdefault(origin, Holder(origin.key))
            self.are_several |= len(self._by_origin) > 1
        return holder

    def finish_step(self) -> None:
        self.step += 1
        self._idle_run = self._saved_run = 0

    def fresh_beside(self, key: str) -> list[Holder[_Entry]]:
        return [holder for holder in self if holder.key != key and not self._is_stale(holder)]

    def next_idle(self) -> _Entry:
        if not (self._idle_run and self._idle):
            sizes = {holder: len(holder.idle) for holder in self if holder.idle}
            self._idle = self._payer(self._paying_key(sizes, self._running_pages)).idle
            self._idle_run = self._run(self._idle)
        self._idle_run -= 1
        return next(iter(self._idle))

    def next_saved(self) -> _Entry | None:
        """Within a key, awaited entries go after all others."""
        if not (self._saved_run and self._saved):
            if not (sizes := {each: sum(map(len, each.saved)) for each in self if any(each.saved)}):
                return None
            sizes = self._paying_key(sizes, lambda key: 0)
            plain = {holder: len(holder.saved[False]) for holder in sizes if holder.saved[False]}
            self._saved = self._payer(plain or sizes).saved[not plain]
            self._saved_run = self._run(self._saved) if plain else 1
        self._saved_run -= 1
        return next(iter(self._saved))

    def _paying_key(
        self, sizes: dict[Holder[_Entry], int], more: Callable[[str], int]
    ) -> dict[Holder[_Entry], int]:
        """The part of `sizes` that is to pay."""
        if len(sizes) == 1:
            return sizes
        if self._is_stale(stalest := min(sizes, key=_by_use)):
            return {stalest: sizes[stalest]}
        totals: Counter[str] = Counter()
        for holder, size in sizes.items():
            totals[holder.key] += size
        key = max(totals, key=lambda key: totals[key] + more(key))
        return {holder: size for holder, size in sizes.items() if holder.key == key}

    def _payer(self, sizes: dict[Holder[_Entry], int]) -> Holder[_Entry]:
        largest = max(sizes, key=sizes.__getitem__)
        return largest if _LARGE_PART * sizes[largest] >= sum(sizes.values()) else min(sizes, key=_by_use)

    def _run(self, queue: OrderedDict[_Entry, None]) -> int:
        return min(len(queue) // 8 + 1, _MAX_RUN) if self.are_several else len(queue)

    def _is_stale(self, holder: Holder[_Entry]) -> bool:
        return self.step - holder.last_used > STALE_STEPS


_by_use = attrgetter("last_used")
