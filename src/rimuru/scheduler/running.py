"""Requests that hold pages: how they start, grow and are preempted."""

from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass, field

from rimuru.memory.geometry import StateSize
from rimuru.scheduler.cache_manager import CacheManager
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.policy.governor import BatchStats, Governor
from rimuru.scheduler.prefix import bundles
from rimuru.scheduler.prefix.cache import Hit, PrefixCache
from rimuru.scheduler.prefix.entries import EntryStore
from rimuru.scheduler.request import Request
from rimuru.scheduler.shares import Shares
from rimuru.scheduler.slots import ExpertSlots
from rimuru.scheduler.waiting import WaitingQueue, by_age


@dataclass(eq=False, kw_only=True)
class RunningQueue:
    """Each holds the pages for all its known tokens. One that is preempted goes back to `waiting`."""

    waiting: WaitingQueue
    shares: Shares
    slots: ExpertSlots
    store: EntryStore
    manager: CacheManager
    prefixes: PrefixCache
    governor: Governor | None
    state: StateSize
    page_tokens: int
    max_running: int
    max_step_pages: int  # entries in all their page lists together
    requests: list[Request] = field(default_factory=list)  # oldest first
    paused: set[Request] = field(default_factory=set)  # these leave at the next step, and wait in no queue
    preemptions: int = 0

    @property
    def slot_count(self) -> int:
        return len(self.slots.slots)

    @property
    def is_shared(self) -> bool:
        """Whether requests have ever come from several origins."""
        return self.store.holders.are_several

    def kv_pages(self, request: Request) -> int:
        return -(-request.num_tokens // self.page_tokens)

    def has_row(self, request: Request) -> bool:
        if len(self.requests) == self.max_running:
            return False
        if self.governor is None or not self.requests:
            return True
        return self.governor.admits(self._batch_stats(request), request.cached_tokens is not None)

    def may_list(self, pages: int) -> bool:
        return self.shares.root.pages + pages <= self.max_step_pages

    def start(self, request: Request, hit: Hit, plan: StepPlan, spare: int) -> bool:
        """Gives a waiting request its pages, if that leaves so many to `spare`."""
        is_new = request.cached_tokens is None
        if not self.prefixes.acquire(request, hit, len(self.requests) + spare, plan):
            return False
        if self.governor is not None and is_new:
            self._note_reuse(self.governor, request)
        self.waiting.admit(request)
        insort(self.requests, request, key=by_age)
        self.shares.start(request.arrival, len(request.pages))
        return True

    def preempt(self, request: Request) -> None:
        self.release(request, preempted=True)
        if request not in self.paused:
            self.enqueue(request)
        self.preemptions += 1

    def enqueue(self, request: Request) -> None:
        self.waiting.push(request, request.num_tokens - self.prefixes.match(request).tokens)

    def release(self, request: Request, preempted: bool = False) -> None:
        del self.requests[bisect_left(self.requests, request.arrival, key=by_age)]
        self.shares.stop(request.arrival, len(request.pages))
        self.prefixes.release(request, preempted)

    def grow(self, plan: StepPlan) -> None:
        """Gives a page to each running request that has outgrown its own, and preempts until those fit."""
        page_tokens = self.page_tokens
        # Each knows one token more than at the last step, at most.
        growing = [
            request for request in self.requests if request.num_tokens > len(request.pages) * page_tokens
        ]
        spare = self._sheltered()
        filling = list(filter(self._outgrows_state, self.requests)) if self.state.grows else []
        while (growing or filling) and not self._can_grow(len(growing), len(filling), spare):
            if (victim := self._victim()) in growing:
                growing.remove(victim)
            if victim in filling:
                filling.remove(victim)
            self.preempt(victim)
        if not (growing or filling):
            return
        if (fresh := self.manager.take(len(growing), len(filling), plan)) is None:
            self.manager.tidy(0, self.requests, plan)
            fresh = self.manager.take(len(growing), len(filling), plan)
        assert fresh is not None
        for request, page in zip(growing, fresh.kv, strict=True):
            request.pages = request.pages + array("i", [page])
        if growing:
            self.shares.grow(list(map(by_age, growing)))
        for request, ssm, conv in zip(filling, fresh.ssm, fresh.conv, strict=True):
            request.state = array("i", bundles.grown(request.state or (), [ssm], [conv]))

    def can_all_grow(self) -> bool:
        """Whether each could have one more page, with none preempted."""
        count = len(self.requests)
        return self._can_grow(count, count * self.state.grows, self._sheltered())

    def fit_drafts(self, request: Request, drafts: list[int], plan: StepPlan) -> None:
        """Drafts get pages only where no request goes short for them, and are cut to the pages at hand."""
        verified = request.num_tokens + len(drafts)
        reach = min(verified + max(plan.draft_passes - 1, 0), request.limit)
        kv = max(-(-reach // self.page_tokens) - len(request.pages), 0)
        state = max(self.state.pages(verified) - bundles.state_pages(request.state or ()), 0)
        if (kv or state) and not self._extend(request, kv, state, plan):
            del drafts[0 if state else len(request.pages) * self.page_tokens - request.num_tokens :]

    def outcast(self) -> Request | None:
        """Sets the quota of cached prefixes, and gives any request that the governor would then not keep."""
        if (governor := self.governor) is None or not governor.rations:
            return None
        self.manager.set_quota(governor.prefix_bytes, governor.trust_in_prefixes, bool(self.requests))
        if len(self.requests) > 1 and not governor.keeps(self._batch_stats(victim := self._victim())):
            return victim
        return None

    def find(self, arrival: int) -> Request:
        return self.requests[bisect_left(self.requests, arrival, key=by_age)]

    def _victim(self) -> Request:
        return self.find(self.shares.victim())

    def _batch_stats(self, request: Request) -> BatchStats:
        """The running requests, with this one whether it runs or not."""
        manager, slot_bytes = self.manager, self.slots.slot_bytes
        own = self.kv_pages(request), self.state.pages(request.num_tokens)
        joins = not request.pages
        more = own if joins else (0, 0)
        slots = manager.slots_beside(*more)
        return BatchStats(
            requests=len(self.requests) + joins,
            tokens=(self.shares.root.pages + more[0]) * self.page_tokens,
            slots=slots,
            taken=(manager.request_bytes() + self.store.size(*more)) / slot_bytes,
            taken_by_one=self.store.size(*own) / slot_bytes,
            displaces=slots < self.slots.most,
        )

    def _note_reuse(self, governor: Governor, request: Request) -> None:
        """Pages that another running request reads too would be there without any quota."""
        pages = len(request.path) - bisect_left(request.path, True, key=lambda entry: entry.pins == 1)
        if pages:
            size = self.store.size(pages, self.state.pages(request.num_computed_tokens))
            governor.note_hit(pages * self.page_tokens, size, self.slot_count, self.manager.tier_shortfall)

    def _extend(self, request: Request, kv: int, state_pages: int, plan: StepPlan) -> bool:
        others = len(self.requests)
        if (
            plan.moves
            or not self.may_list(kv + others)
            or not self.manager.fits(kv + others, state_pages + others * self.state.grows)
            or (fresh := self.manager.take(kv, state_pages, plan)) is None
        ):
            return False
        if kv:
            request.pages = request.pages + array("i", fresh.kv)
            self.shares.grow([request.arrival] * kv)
        if state_pages:
            request.state = array("i", bundles.grown(request.state or (), fresh.ssm, fresh.conv))
        return True

    def _sheltered(self) -> int:
        return self.manager.shelter(self.shares.busiest_key()) if self.is_shared else 0

    def _can_grow(self, kv: int, state_pages: int, spare: int) -> bool:
        return self.manager.fits(kv + spare * (len(self.requests) > 1), state_pages) and self.may_list(kv)

    def _outgrows_state(self, request: Request) -> bool:
        return self.state.pages(request.num_tokens) > bundles.state_pages(request.state or ())
