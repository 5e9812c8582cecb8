"""Cached prefixes as a tree of entries, each in the pool, the host tier or both, and their eviction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.memory.levels import require
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.prefix import bundles
from rimuru.scheduler.prefix.bundles import Bundle
from rimuru.scheduler.prefix.holders import Holder, Holders
from rimuru.scheduler.prefix.host_tier import HostTier

_NOBODY: "Holder[Entry]" = Holder()  # holds the roots


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Entry:
    """A full KV page; or a snapshot, which is a leaf: a state, and the partial KV page before it, if any."""

    parent: "Entry | None" = None  # none for a root, and once it is removed
    key: bytes = b""  # the tokens that it adds to its parent's, in full, so that no hit is ever wrong
    children: "dict[bytes, Entry]" = field(default_factory=dict)
    holder: "Holder[Entry]" = _NOBODY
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


class EntryStore:
    """An entry is pinned only if its parent is, and in the pool only if its parent is.

    Both tiers evict what the chosen holder used longest ago. Children are queued before their parents, and a
    parent that outlasts its holder's children passes to another's, so a prefix loses its end first.
    """

    def __init__(
        self, allocator: Allocator, tier: HostTier, hybrid: bool, running_pages: Callable[[str], int]
    ) -> None:
        self.tier = tier
        self.holders: Holders[Entry] = Holders(running_pages)
        self.state_page_bytes = allocator.geometry.ssm_bytes + allocator.geometry.conv_bytes
        self.idle_kv = self.idle_state_pages = 0  # in the pool, and not pinned
        self._allocator = allocator
        self._hybrid = hybrid
        self._owners: dict[int, Entry] = {}  # by page of the pool
        self._copied: set[Entry] = set()  # nothing else need keep these alive: roots and holders are weak
        # Of the step being planned:
        self._restoring: list[Entry] = []  # kept out of `saved`, or a save could overwrite them first
        self._moved_from: dict[int, int] = {}  # saves run before moves, so they read the old address

    @property
    def idle_bytes(self) -> int:
        return self.size(self.idle_kv, self.idle_state_pages)

    def size(self, kv: int, state_pages: int) -> int:
        return kv * self._allocator.geometry.kv_bytes + state_pages * self.state_page_bytes

    def idle_bytes_beside(self, key: str) -> int:
        """Of other keys that have been here lately, counting a KV page with each snapshot."""
        return sum(
            self.size(len(each.idle), each.idle_state_pages) for each in self.holders.fresh_beside(key)
        )

    def add(self, parent: Entry, key: bytes, pages: Bundle, holder: Holder[Entry]) -> Entry:
        """A new entry, pinned, that owns these pages of the pool."""
        parent.children[key] = entry = Entry(parent, key, {}, holder, pins=1)
        self.place(entry, pages)
        return entry

    def add_run(
        self, parent: Entry, keys: Iterable[bytes], pages: Iterable[int], holder: Holder[Entry]
    ) -> list[Entry]:
        """As `add`, for KV pages that each continue the one before."""
        run, owners = [], self._owners
        for key, page in zip(keys, pages, strict=True):
            parent.children[key] = owners[page] = entry = Entry(parent, key, {}, holder, (page,), (), 1)
            run.append(parent := entry)
        return run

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
            elif _unqueue_copy(entry):
                self._restoring.append(entry)

    def unpin(self, path: Sequence[Entry], holder: Holder[Entry] | None = None) -> None:
        """`holder` has used them."""
        if holder is not None:
            holder.last_used = self.holders.step
        for entry in reversed(path):
            entry.pins -= 1
            if self._is_useless(entry):
                self.remove(entry)
            elif entry.pool and not entry.pins:
                if holder is not None and holder is not entry.holder:
                    self._pass_on(entry, holder)
                entry.holder.idle[entry] = None
                self.idle_kv += bundles.kv_pages(entry.pool)
                if state_pages := bundles.state_pages(entry.pool):
                    self.idle_state_pages += state_pages
                    entry.holder.idle_state_pages += state_pages

    def set_awaited(self, path: Sequence[Entry], awaited: bool) -> None:
        for entry in reversed(path):
            is_queued, entry.awaited = _unqueue_copy(entry), awaited
            if is_queued:
                _queue_copy(entry)

    def take_over(self, snapshot: Entry) -> Bundle:
        """Removes a snapshot, and leaves its pages of the pool to the caller."""
        pages = self._disown(snapshot)
        self.remove(snapshot)
        return pages

    def evict(self, save: bool) -> int:
        """Takes an idle entry out of the pool. Returns the bytes that this copies to the host."""
        entry, copied = self.holders.next_idle(), 0
        while self.holders.are_several and (heir := _heir(entry, attrgetter("pool"))):
            self._pass_on(entry, heir)
            entry = self.holders.next_idle()
        if save and not entry.host and self._save(entry):
            copied = self.size(bundles.kv_pages(entry.pool), bundles.state_pages(entry.pool))
        if entry.host:
            bundles.free(self._allocator, self._disown(entry))
            _queue_copy(entry)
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
                _queue_copy(entry)
        self._restoring, self._moved_from = [], {}
        self.holders.finish_step()

    def check(self, roots: Iterable[Entry], pins: dict[Entry, int]) -> list[Entry]:
        """Raises `AssertionError` unless the trees, the queues and the tier agree. Returns the entries."""
        entries = [entry for root in roots for entry in root.descendants()]
        require(pins == {entry: entry.pins for entry in entries if entry.pins}, "pins are running requests'")
        idle = {entry for entry in entries if entry.pool and not entry.pins}
        holders = list(self.holders)
        queued = {(entry, holder) for holder in holders for entry in holder.idle}
        require({(entry, entry.holder) for entry in idle} == queued, "an unpinned entry can be evicted")
        saved = {(entry, holder) for holder in holders for queue in holder.saved for entry in queue}
        require({(entry, entry.holder) for entry in entries if entry.host} == saved, "so can every host copy")
        for holder in holders:
            state_pages = sum(bundles.state_pages(entry.pool) for entry in holder.idle)
            require(holder.idle_state_pages == state_pages, "a holder's snapshots are counted")
        require(self.idle_kv == sum(bundles.kv_pages(entry.pool) for entry in idle), "idle KV is counted")
        require(
            self.idle_state_pages == sum(bundles.state_pages(entry.pool) for entry in idle),
            "so are snapshots",
        )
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
            oldest = None if entry.host else self.holders.next_saved()
            if oldest is None or (oldest.awaited > entry.awaited and oldest.holder.key == entry.holder.key):
                break
            if oldest.pool:
                self._drop_copy(oldest)
            elif oldest.children and (heir := _heir(oldest, _has_fewer_copies)):
                self._pass_on(oldest, heir)
            else:
                self.remove(oldest)
        if entry.host:
            self._copied.add(entry)
        return bool(entry.host)

    def _drop_copy(self, entry: Entry) -> None:
        if entry.host:
            _unqueue_copy(entry)
            self._copied.remove(entry)
            self.tier.drop(entry.host)
            entry.host = ()

    def _disown(self, entry: Entry) -> Bundle:
        self._leave_idle(entry)
        pages, entry.pool = entry.pool, ()
        for page in pages:
            del self._owners[page]
        return pages

    def _leave_idle(self, entry: Entry) -> None:
        if entry in entry.holder.idle:
            del entry.holder.idle[entry]
            self.idle_kv -= bundles.kv_pages(entry.pool)
            if state_pages := bundles.state_pages(entry.pool):
                self.idle_state_pages -= state_pages
                entry.holder.idle_state_pages -= state_pages

    def _pass_on(self, entry: Entry, heir: Holder[Entry]) -> None:
        """It goes to the end of the queues that it is in. A snapshot must not be idle."""
        is_queued = _unqueue_copy(entry)
        if entry in entry.holder.idle:
            del entry.holder.idle[entry]
            heir.idle[entry] = None
        entry.holder = heir
        if is_queued:
            _queue_copy(entry)


def _heir(entry: Entry, qualifies: Callable[[Entry], object]) -> Holder[Entry] | None:
    return next((child.holder for child in entry.children.values() if qualifies(child)), None)


def _has_fewer_copies(child: Entry) -> bool:
    """Than its parent's holder would keep, so that no entry is passed back and forth."""
    assert child.parent is not None
    return sum(map(len, child.holder.saved)) + 1 < sum(map(len, child.parent.holder.saved))


def _queue_copy(entry: Entry) -> None:
    queue = entry.holder.saved[entry.awaited]
    queue[entry] = None
    queue.move_to_end(entry)


def _unqueue_copy(entry: Entry) -> bool:
    """Whether it was queued."""
    return entry.holder.saved[entry.awaited].pop(entry, False) is None
