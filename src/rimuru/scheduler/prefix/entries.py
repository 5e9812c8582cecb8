"""Cached prefixes as a tree of entries, each in the pool, the host tier or both, and their eviction."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.memory.levels import require
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.prefix import bundles
from rimuru.scheduler.prefix.bundles import Bundle
from rimuru.scheduler.prefix.host_tier import HostTier


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Entry:
    """A full KV page; or a snapshot, which is a leaf: a state, and the partial KV page before it, if any."""

    parent: "Entry | None" = None  # none for a root, and once it is removed
    key: bytes = b""  # the tokens that it adds to its parent's, in full, so that no hit is ever wrong
    children: "dict[bytes, Entry]" = field(default_factory=dict)
    pool: Bundle = ()
    host: Bundle = ()
    pins: int = 0
    parked: bool = False  # a preempted request's state, which is used once
    awaited: bool = False  # a preempted request will come back for it

    def descendants(self) -> Iterator["Entry"]:
        stack = list(self.children.values())
        while stack:
            entry = stack.pop()
            stack += entry.children.values()
            yield entry


class _HostCopies:
    """The entries whose host copy may be dropped: the oldest first, and awaited ones after all others."""

    def __init__(self) -> None:
        self._queues: tuple[OrderedDict[Entry, None], ...] = OrderedDict(), OrderedDict()

    def __iter__(self) -> Iterator[Entry]:
        return chain(*self._queues)

    def push(self, entry: Entry) -> None:
        self.discard(entry)
        self._queues[entry.awaited][entry] = None

    def discard(self, entry: Entry) -> bool:
        """Whether it was here."""
        for queue in self._queues:
            if entry in queue:
                del queue[entry]
                return True
        return False


class EntryStore:
    """An entry is pinned only if its parent is, and in the pool only if its parent is.

    Both tiers evict what was used longest ago. Children are queued before their parents, so a prefix loses
    its end and never its head.
    """

    def __init__(self, allocator: Allocator, tier: HostTier, layers: int) -> None:
        self.tier = tier
        self.state_bytes = layers * (allocator.geometry.ssm_bytes + allocator.geometry.conv_bytes)
        self.idle_kv = self.idle_states = 0  # in the pool, and not pinned
        self._allocator = allocator
        self._hybrid = layers > 0
        self._idle: OrderedDict[Entry, None] = OrderedDict()
        self._saved = _HostCopies()
        self._owners: dict[int, Entry] = {}  # by page of the pool
        # Of the step being planned:
        self._restoring: list[Entry] = []  # kept out of `_saved`, or a save could overwrite them first
        self._moved_from: dict[int, int] = {}  # saves run before moves, so they read the old address

    @property
    def idle_bytes(self) -> int:
        return self.idle_kv * self._allocator.geometry.kv_bytes + self.idle_states * self.state_bytes

    def add(self, parent: Entry, key: bytes, pages: Bundle) -> Entry:
        """A new entry, pinned, that owns these pages of the pool."""
        parent.children[key] = entry = Entry(parent, key, pins=1)
        self.place(entry, pages)
        return entry

    def place(self, entry: Entry, pages: Bundle) -> None:
        """Gives a pinned entry its pages in the pool."""
        entry.pool = pages
        for page in pages:
            self._owners[page] = entry

    def pin(self, path: Iterable[Entry]) -> None:
        for entry in path:
            entry.pins += 1
            if entry.pool:
                self._leave_idle(entry)
            elif self._saved.discard(entry):
                self._restoring.append(entry)

    def unpin(self, path: Sequence[Entry]) -> None:
        for entry in reversed(path):
            entry.pins -= 1
            if self._is_useless(entry):
                self.remove(entry)
            elif entry.pool and not entry.pins:
                self._idle[entry] = None
                self.idle_kv += bundles.kv_pages(entry.pool)
                self.idle_states += bundles.states(entry.pool)

    def set_awaited(self, path: Sequence[Entry], awaited: bool) -> None:
        for entry in reversed(path):
            entry.awaited = awaited
            if self._saved.discard(entry):
                self._saved.push(entry)

    def take_over(self, snapshot: Entry) -> Bundle:
        """Removes a snapshot, and leaves its pages of the pool to the caller."""
        pages = self._disown(snapshot)
        self.remove(snapshot)
        return pages

    def evict(self, save: bool) -> int:
        """Takes the oldest idle entry out of the pool. Returns the bytes that this copies to the host."""
        entry, copied = next(iter(self._idle)), 0
        if save and not entry.host and self._save(entry):
            kv_bytes = self._allocator.geometry.kv_bytes
            copied = bundles.kv_pages(entry.pool) * kv_bytes + bundles.states(entry.pool) * self.state_bytes
        if entry.host:
            bundles.free(self._allocator, self._disown(entry))
            self._saved.push(entry)
        elif entry.parent is not None:
            self.remove(entry)
        return copied

    def remove(self, entry: Entry) -> None:
        """Forgets an entry, all that lies below it, and what was kept for its sake alone."""
        while (parent := entry.parent) is not None:
            del parent.children[entry.key]
            for doomed in (entry, *entry.descendants()):
                bundles.free(self._allocator, self._disown(doomed))
                self._drop_copy(doomed)
                doomed.parent = None
                doomed.children.clear()
            if not self._is_useless(parent):
                return
            entry = parent

    def repoint(self, moved: dict[int, int]) -> None:
        for entry in dict.fromkeys(self._owners.pop(page) for page in moved if page in self._owners):
            self.place(entry, tuple(moved.get(page, page) for page in entry.pool))
        self._moved_from = {destination: source for source, destination in moved.items()}

    def finish_step(self, plan: StepPlan) -> None:
        plan.saves = self.tier.take_saves()
        for entry in reversed(self._restoring):
            if entry.host:
                self._saved.push(entry)
        self._restoring, self._moved_from = [], {}

    def check(self, roots: Iterable[Entry], pins: dict[Entry, int]) -> list[Entry]:
        """Raises `AssertionError` unless the trees, the queues and the tier agree. Returns the entries."""
        entries = [entry for root in roots for entry in root.descendants()]
        require(pins == {entry: entry.pins for entry in entries if entry.pins}, "pins are running requests'")
        idle = {entry for entry in entries if entry.pool and not entry.pins}
        require(idle == self._idle.keys(), "an entry that is not pinned can be evicted")
        require({entry for entry in entries if entry.host} == set(self._saved), "so can every host copy")
        require(self.idle_kv == sum(bundles.kv_pages(entry.pool) for entry in idle), "idle KV is counted")
        require(self.idle_states == sum(bundles.states(entry.pool) for entry in idle), "so are snapshots")
        require(self._owners == {page: entry for entry in entries for page in entry.pool}, "owners are known")
        for entry in entries:
            require(bool(entry.pool or entry.host) and not self._is_useless(entry), "an entry serves a hit")
            require(
                bool(entry.pool) or not any(child.pool for child in entry.children.values()),
                "the pool holds the head of a prefix",
            )
        self.tier.allocator.check()
        held = [page for kind in REQUEST_KINDS for page in self.tier.allocator.held(kind)]
        copies = [page for entry in entries for page in entry.host]
        require(sorted(copies) == sorted(held), "a host page belongs to one entry")
        return entries

    def _is_useless(self, entry: Entry) -> bool:
        """A hybrid can use KV only up to a snapshot."""
        return self._hybrid and not (entry.pins or entry.children) and len(entry.pool or entry.host) == 1

    def _save(self, entry: Entry) -> bool:
        if not self.tier.could_hold(entry.pool):
            return False
        source = tuple(self._moved_from.get(page, page) for page in entry.pool)
        while entry.parent is not None:  # making room may drop the last snapshot that it serves
            entry.host = self.tier.save(source)
            oldest = None if entry.host else next(iter(self._saved), None)
            if oldest is None or oldest.awaited > entry.awaited:
                break
            if oldest.pool:
                self._drop_copy(oldest)
            else:
                self.remove(oldest)
        return bool(entry.host)

    def _drop_copy(self, entry: Entry) -> None:
        if entry.host:
            self._saved.discard(entry)
            self.tier.drop(entry.host)
            entry.host = ()

    def _disown(self, entry: Entry) -> Bundle:
        self._leave_idle(entry)
        pages, entry.pool = entry.pool, ()
        for page in pages:
            del self._owners[page]
        return pages

    def _leave_idle(self, entry: Entry) -> None:
        if entry in self._idle:
            del self._idle[entry]
            self.idle_kv -= bundles.kv_pages(entry.pool)
            self.idle_states -= bundles.states(entry.pool)
