"""The prefix cache as requests meet it: what they find, what they hold while running, what they leave."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from rimuru.images import overlapping
from rimuru.memory.allocator import Allocator
from rimuru.memory.geometry import StateSize
from rimuru.scheduler.cache_manager import CacheManager
from rimuru.scheduler.plan import Span, StepPlan
from rimuru.scheduler.prefix import bundles
from rimuru.scheduler.prefix.entries import Entry, EntryStore
from rimuru.scheduler.prefix.snapshots import history_end, is_worthwhile
from rimuru.scheduler.request import Request

MIN_AWAITED_TOKENS = 1024  # fewer are computed twice sooner than another pass is run


class Hit(NamedTuple):
    tokens: int
    snapshot: Entry | None = None  # a hybrid's state after those tokens


class PrefixCache:
    """Each salt has a tree of prefixes, and a request neither finds nor waits for anything outside its own.

    Unless `enabled`, each request has a tree to itself, which holds its pages while it is preempted.
    """

    def __init__(
        self, allocator: Allocator, store: EntryStore, manager: CacheManager, state: StateSize, enabled: bool
    ) -> None:
        self._allocator = allocator
        self._store = store
        self._manager = manager
        self._state, self._hybrid = state, state.most > 0
        self._enabled = enabled
        self._page_tokens = allocator.geometry.kv_tokens
        # By salt. A root lasts for as long as a request or a cached entry refers to it.
        self.roots: WeakValueDictionary[str | None, Entry] = WeakValueDictionary()
        # What the step being planned uses, and so must stay where it is until the plan is whole:
        self._read: list[Entry] = []  # snapshots
        self._written: list[Entry] = []  # snapshots
        self._duplicates: list[int] = []  # KV pages whose tokens the cache already has

    def root(self, salt: str | None = None) -> Entry:
        """For a new request."""
        return self.roots.setdefault(salt, Entry()) if self._enabled else Entry()

    def is_shared(self, request: Request) -> bool:
        """Whether others use the request's tree."""
        return self.roots.get(request.params.cache_salt) is request.root

    def match(self, request: Request) -> Hit:
        """The most that a waiting request can skip. Goes on from the last match, and pins nothing."""
        path, tokens, size = request.path, request.tokens, self._page_tokens
        usable = min(len(tokens), request.num_tokens - 1, request.skippable)
        while path and path[-1].parent is None:
            path.pop()
        entry = _tip(request, len(path))
        for start in range(len(path) * size, usable - size + 1, size):
            if (child := entry.children.get(request.key(start, start + size))) is None:
                break
            path.append(entry := child)
        if not self._hybrid:
            return Hit(len(path) * size)
        for depth in range(len(path), -1, -1):
            children, start = _tip(request, depth).children, depth * size
            if len(children) > (depth < len(path)):  # it has others than the path's next
                for stop in range(min(start + size - 1, usable), start - 1, -1):
                    if snapshot := children.get(request.key(start, stop)):
                        return Hit(stop, snapshot)
        return Hit(0)

    def awaits(self, request: Request, hit: Hit, leaders: Iterable[Request]) -> bool:
        """Whether a waiting request will find much more cached once these prompts have run in this step.

        If so, a hybrid's leader is asked for a snapshot where the two part.
        """
        size = self._page_tokens
        if not self._enabled or request.num_tokens - hit.tokens <= MIN_AWAITED_TOKENS:
            return False
        for leader in leaders:
            if leader.root is not request.root:
                continue
            least = max(hit.tokens + MIN_AWAITED_TOKENS, leader.num_computed_tokens + 1)
            stops = range(
                least + -least % size,
                min(len(leader.tokens), request.num_tokens - 1, request.skippable) + 1,
                size,
            )
            if stops and leader.key(0, stops[0]) == request.key(0, stops[0]):
                shared = bisect_left(
                    stops, True, key=lambda stop: leader.key(0, stop) != request.key(0, stop)
                )
                if self._hybrid and stops[shared - 1] not in leader.snapshot_wishes:
                    insort(leader.snapshot_wishes, stops[shared - 1])
                return True
        return False

    def acquire(self, request: Request, hit: Hit, others: int, plan: StepPlan) -> bool:
        """Gives a request the pages for all its known tokens and its state, or else nothing.

        A page stays free for each of the `others` that run, or their next tokens would preempt it.
        """
        store, snapshot = self._store, hit.snapshot
        shared = request.path[: hit.tokens // self._page_tokens]
        pages, state_pages = (
            -(-request.num_tokens // self._page_tokens),
            self._state.pages(request.num_tokens),
        )
        kv = pages + others - bisect_left(shared, True, key=lambda entry: not entry.pins)
        state_room = state_pages + others * self._state.grows
        if not self._manager.fits(kv, state_room):
            return False
        inherited: bundles.Bundle = ()
        if snapshot and snapshot.pool and not snapshot.pins:
            fits_beside = self._manager.fits(
                kv + bundles.kv_pages(snapshot.pool), state_room + bundles.state_pages(snapshot.pool)
            )
            if snapshot.parked or not (fits_beside or others):
                inherited = snapshot.pool
            elif not fits_beside:
                return False
        in_pool = bisect_left(shared, True, key=lambda entry: not entry.pool)
        store.pin(pinned := [*shared, snapshot] if snapshot else shared)
        fresh = self._manager.take(
            pages - in_pool - bundles.kv_pages(inherited), state_pages - bundles.state_pages(inherited), plan
        )
        if fresh is None:
            store.unpin(pinned)
            return False

        for entry, page in zip(shared[in_pool:], fresh.kv, strict=False):
            store.place(entry, (page,))
            plan.restores.setdefault("kv", []).append((entry.host[0], page))
        own, state = fresh.kv[len(shared) - in_pool :], fresh.ssm + fresh.conv
        if snapshot and inherited:
            partial = bundles.kv_pages(store.take_over(snapshot))
            own, state = (
                [*inherited[:partial], *own],
                bundles.grown(inherited[partial:], fresh.ssm, fresh.conv),
            )
        elif snapshot:
            source, copies = (snapshot.pool, plan.moves) if snapshot.pool else (snapshot.host, plan.restores)
            filled, _ = bundles.split(state, bundles.state_pages(source))
            bundles.add_copies(copies, source, (*own[: bundles.kv_pages(source)], *filled))
            self._read.append(snapshot)
        self._note_hit(request, hit)
        self._await(request, ())
        request.path = shared
        request.pages = array("i", [entry.pool[0] for entry in shared] + own)
        request.state = array("i", state) if state else None
        return True

    def record(self, request: Request, span: Span, others: int, plan: StepPlan) -> None:
        """Caches what a span of several tokens computes. Nobody may be admitted later in the same step."""
        if not self._enabled:
            return
        self._duplicates += self._publish(request)
        wishes = request.snapshot_wishes
        while wishes and wishes[0] <= request.num_computed_tokens:
            if (position := wishes.pop(0)) > span.start:
                self._take_snapshot(request, span, position, others, plan)

    def release(self, request: Request, preempted: bool) -> None:
        """Steps that are already planned may still use the pages: they run before any later owner's."""
        keeps = self._enabled or (preempted and self._store.tier.allocator.huge_pages > 0)
        if keeps:
            self._allocator.free("kv", self._publish(request))
        own, snapshot = request.pages[len(request.path) :], None
        if request.state and keeps and (snapshot := self._leave_state(request, preempted)):
            del own[: bundles.kv_pages(snapshot.pool)]
        elif request.state:
            bundles.free(self._allocator, request.state)
        self._allocator.free("kv", own)
        self._store.unpin(request.path, request.holder)
        if preempted:
            self._await(request, [*request.path, snapshot] if snapshot else [*request.path])
        request.skippable = max(request.skippable, request.num_computed_tokens)
        request.pages, request.state, request.num_computed_tokens = array("i"), None, 0

    def forget(self, request: Request) -> None:
        """For a request that holds no pages and will not run again."""
        self._await(request, ())
        if not self.is_shared(request):
            for entry in list(request.root.children.values()):
                self._store.remove(entry)

    def discard(self, entries: Iterable[Entry]) -> None:
        """No request finds these again, nor what lies below them. One that is pinned waits to be evicted."""
        for entry in entries:
            if not entry.pins:
                self._store.remove(entry)
            elif entry.parent is not None:
                del entry.parent.children[entry.key]
                entry.key = id(entry).to_bytes(9)  # unique, and of a length that no tokens have
                entry.parent.children[entry.key] = entry

    def finish_step(self, plan: StepPlan) -> None:
        self._store.finish_step(plan)  # first, or removing a snapshot would cancel its save
        for snapshot in self._read + self._written:
            self._store.unpin([snapshot])
            if snapshot.parked and not snapshot.pins:
                self._store.remove(snapshot)
        self._allocator.free("kv", self._duplicates)
        self._read, self._written, self._duplicates = [], [], []

    def _await(self, request: Request, entries: Sequence[Entry]) -> None:
        """These are sure to be needed, so finished requests' pages must not push them out of the tier."""
        self._store.set_awaited(request.left, False)
        self._store.set_awaited(entries, True)
        request.left = entries

    def _note_hit(self, request: Request, hit: Hit) -> None:
        request.num_computed_tokens = hit.tokens
        if self._hybrid:
            wishes = {history_end(request.prompt_length, self._page_tokens)}
            if request.cached_tokens is None:
                wishes.add(len(request.path) * self._page_tokens)  # where it branches from the cache's KV
            request.snapshot_wishes = sorted(wishes)
            if not (hit.snapshot and hit.snapshot.parked):
                request.last_snapshot = hit.tokens
        if request.cached_tokens is None:
            request.cached_tokens = hit.tokens

    def _publish(self, request: Request) -> list[int]:
        """Hands the request's full pages to the cache. Returns those for which it now uses the cache's."""
        path, tokens, size = request.path, request.tokens, self._page_tokens
        pages, duplicates = request.pages[:], []
        parent = _tip(request, len(path))
        full = range(len(path), min(request.num_computed_tokens, len(tokens)) // size)
        keys = request.page_keys(full, size)
        for index, key in zip(full, keys, strict=True):
            if (entry := parent.children.get(key)) is None:  # and so it has none of the later pages either
                run = self._store.add_run(
                    parent, keys[index - full.start :], pages[index : full.stop], request.holder
                )
                request.written += run
                path += run
                break
            self._store.pin([entry])
            if entry.pool:
                duplicates.append(pages[index])
                pages[index] = entry.pool[0]
            else:
                self._store.place(entry, (pages[index],))
                request.written.append(entry)
            path.append(parent := entry)
        request.pages = pages
        return duplicates

    def _take_snapshot(
        self, request: Request, span: Span, position: int, others: int, plan: StepPlan
    ) -> None:
        parent = _tip(request, position // self._page_tokens)
        if b"" not in parent.children:
            crowded = self._manager.overflows_tier(
                sum(bundles.state_pages(each.pool) for each in self._written)
            )
            pages = self._state.pages(position)
            saves_image = not crowded and any(overlapping(request.images, request.last_snapshot, position))
            if not (
                (saves_image or is_worthwhile(position, request.last_snapshot, crowded))
                and self._manager.fits(others, pages + others * self._state.grows)
            ):
                return
            if (fresh := self._manager.take(0, pages, plan)) is None:
                return
            state = (*fresh.ssm, *fresh.conv)
            self._written.append(snapshot := self._store.add(parent, b"", state, request.holder))
            request.written.append(snapshot)
            span.snapshots += ((position, array("i", state)),)
        request.last_snapshot = position

    def _leave_state(self, request: Request, preempted: bool) -> Entry | None:
        """Makes the request's own state a snapshot, unless the last token in it is not known yet."""
        position, depth = request.num_computed_tokens, len(request.path)
        parent, key = _tip(request, depth), request.key(depth * self._page_tokens, position)
        if position > len(request.tokens) or key in parent.children:
            return None
        # Stricter than in a prompt: a template that drops reasoning never comes back to a reply's end.
        if not (preempted or is_worthwhile(position, request.last_snapshot, self._manager.excess() > 0)):
            return None
        assert request.state is not None
        filled, unfilled = bundles.split(request.state, self._state.pages(position))
        bundles.free(self._allocator, unfilled)
        pages = (*request.pages[depth : depth + bool(key)], *filled)
        snapshot = self._store.add(parent, key, pages, request.holder)
        snapshot.parked = preempted
        request.written.append(snapshot)
        self._store.unpin([snapshot])
        return snapshot


def _tip(request: Request, depth: int) -> Entry:
    return request.path[depth - 1] if depth else request.root
