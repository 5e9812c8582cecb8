"""Chooses each step's tokens and pages, while the step before may still be running."""

from array import array
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, count, islice, repeat

from rimuru.errors import RequestError
from rimuru.memory.allocator import Allocator
from rimuru.memory.levels import require
from rimuru.sampling import SamplingParams, check_max_tokens
from rimuru.scheduler.adjuster import Adjuster, ExpertCounts
from rimuru.scheduler.plan import Sampled, StepPlan
from rimuru.scheduler.request import Request, check_length
from rimuru.scheduler.slots import ExpertSlots
from rimuru.scheduler.waiting import OVERTAKING_SHARE, WaitingQueue, by_age


@dataclass(frozen=True)
class BatchLimits:
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int | None


@dataclass(slots=True)
class _Batch:
    """A step being put together. Its pages are only counted, until the adjuster has seen the total."""

    tokens_left: int
    pages_left: int  # KV pages, once experts have yielded all they can
    singles: list[Request] = field(default_factory=list)  # each runs one token
    chunks: list[tuple[Request, int]] = field(default_factory=list)  # each runs that many
    new_pages: dict[Request, int] = field(default_factory=dict)

    def run(self, request: Request) -> None:
        tokens = min(request.known - request.computed, self.tokens_left)
        self.tokens_left -= tokens
        if tokens == 1:
            self.singles.append(request)
        else:
            self.chunks.append((request, tokens))


class Scheduler:
    """Every running request advances in every step, and holds the pages for all its known tokens.

    The oldest request is never preempted and fits the pool alone, so every request ends.
    """

    def __init__(
        self,
        allocator: Allocator,
        experts: ExpertCounts,
        adjuster: Adjuster,
        limits: BatchLimits,
        *,
        recurrent_layers: int = 0,
        prefix_caching: bool = False,
        host: Allocator | None = None,
    ) -> None:
        self._allocator = allocator
        self._limits = limits
        self._page_tokens = allocator.geometry.kv_tokens
        self._slots = ExpertSlots(allocator, experts, adjuster)
        self._requests: dict[str, Request] = {}  # the unfinished ones
        self._running: list[Request] = []  # oldest first
        self._waiting = WaitingQueue()
        self._uncommitted: deque[tuple[StepPlan, list[Request]]] = deque()  # with those they sample for
        self._arrivals = count()
        self.permanent_pages = list(self._slots.permanent)
        self.initial_slots = list(self._slots.slots)
        self.max_kv_pages = self._slots.max_kv_pages
        self.pool_tokens = self.max_kv_pages * self._page_tokens
        self.max_running = min(
            self.max_kv_pages, limits.max_num_batched_tokens, limits.max_num_seqs or self.max_kv_pages
        )
        self.max_step_pages = self.max_kv_pages
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def slot_count(self) -> int:
        return len(self._slots.slots)

    @property
    def kv_usage(self) -> float:
        return len(self._allocator.held("kv")) / self.max_kv_pages

    def pool_bytes(self) -> dict[str, int]:
        """By `HOLDERS`. The tails that no page covers count as free."""
        held = self._allocator.held_bytes
        taken = {"experts": held("expert"), "kv": held("kv"), "ssm": held("ssm"), "conv": held("conv")}
        return {**taken, "prefix": 0, "staging": 0, "free": self._allocator.total_bytes - sum(taken.values())}

    def add(
        self,
        request_id: str,
        prompt: list[int],
        params: SamplingParams,
        seed: int,
        end_tokens: frozenset[int],
    ) -> None:
        if request_id in self._requests:
            raise RequestError(f"A request with the id {request_id!r} has not ended yet: use another id")
        check_length(len(prompt), self._limits.max_model_len, self.pool_tokens)
        limit = min(self._limits.max_model_len, self.pool_tokens)
        if params.max_tokens is not None:
            limit = min(limit, len(prompt) + check_max_tokens("max_tokens", params.max_tokens))
        request = Request(
            request_id=request_id,
            arrival=next(self._arrivals),
            params=params,
            seed=seed,
            end_tokens=end_tokens,
            limit=limit,
            tokens=array("i", prompt),
            known=len(prompt),
        )
        self._requests[request_id] = request
        self._waiting.push(request)

    def abort(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)

    def schedule(self) -> StepPlan:
        """The next step. At most one earlier plan with spans may be uncommitted."""
        if len(self._uncommitted) > 1:
            raise RuntimeError("Two steps are uncommitted: commit the older before planning a third")
        for request in [request for request in self._running if request.known == request.limit]:
            self._release(request)  # its last token is on the way, and needs no KV
        preemptions = self.preemptions
        batch = self._make_room_for_running()
        self._choose_tokens(batch, admit=self.preemptions == preemptions)
        plan = StepPlan()
        self._assign_pages(batch, plan)
        self._write_spans(batch, plan)
        return plan

    def commit(self, plan: StepPlan, tokens: list[int]) -> list[Sampled]:
        """Takes one token for each of the plan's sampling spans. Plans are committed in order."""
        if not tokens and not any(span.samples for span in plan.spans):
            return []
        if not self._uncommitted or self._uncommitted[0][0] is not plan:
            raise RuntimeError("This plan is not the oldest uncommitted one")
        _, requests = self._uncommitted.popleft()
        sampled = []
        for index, (request, token) in enumerate(zip(requests, tokens, strict=True)):
            # By identity: the id of a request that has ended may already belong to a new one.
            if self._requests.get(request.request_id) is request:
                reason = request.accept(token)
                sampled.append(Sampled(index, request.request_id, token, reason))
                if reason:
                    self._finish(request)
        return sampled

    def check(self) -> None:
        """Raises `AssertionError` unless the requests, the slots and the allocator agree."""
        self._allocator.check()
        self._slots.check()
        pages = [page for request in self._requests.values() for page in request.pages]
        require(sorted(pages) == sorted(self._allocator.held("kv")), "a KV page belongs to one request")
        require(len(pages) <= self.max_kv_pages, "KV stays within the policy's share")
        unfinished = sorted(self._requests.values(), key=by_age)
        running = [request for request in unfinished if request.pages]
        waiting = [request for request in unfinished if not request.pages and request.known < request.limit]
        require(running == self._running, "a request is running if it holds pages")
        require(waiting == list(self._waiting), "any other that has tokens to run is waiting")
        for request in unfinished:
            require(request.computed <= len(request.pages) * self._page_tokens, "computed tokens have pages")
            require(request.computed < request.known <= request.limit, "token counts are in order")

    def _make_room_for_running(self) -> _Batch:
        """Counts the pages that running requests have outgrown, and preempts until those fit."""
        page_tokens = self._page_tokens
        # Each knows one token more than at the last step, at most.
        growing = {
            request: 1 for request in self._running if request.known > len(request.pages) * page_tokens
        }
        while (pages_left := self.max_kv_pages - len(self._allocator.held("kv")) - len(growing)) < 0:
            youngest = self._running[-1]
            growing.pop(youngest, None)
            self._release(youngest)
            self._waiting.push(youngest)
            self.preemptions += 1
        return _Batch(self._limits.max_num_batched_tokens, pages_left, new_pages=growing)

    def _choose_tokens(self, batch: _Batch, admit: bool) -> None:
        """Streams first, then short prompts within their share, then prompts by age.

        A request is admitted only into a step with a token to spare, and only the step's last prompt is cut.
        So no more requests run than a step has tokens, and at most one is part of the way through its prompt.
        """
        prefilling = []
        for request in self._running:
            if request.known - request.computed == 1:
                batch.singles.append(request)
            else:
                prefilling.append(request)
        batch.tokens_left -= len(batch.singles)
        reserved = batch.tokens_left - batch.tokens_left // OVERTAKING_SHARE
        while admit and (short := self._waiting.overtaker(batch.tokens_left - reserved)):
            if not self._admit(short, batch):
                break
        for request in prefilling:
            batch.run(request)
        while admit and batch.tokens_left and self._waiting:
            if not self._admit(self._waiting.oldest, batch):
                break

    def _admit(self, request: Request, batch: _Batch) -> bool:
        pages = -(-request.known // self._page_tokens)
        # A page stays free for each running request, or their next tokens would preempt the newcomer.
        running = len(self._running)
        if running == self._limits.max_num_seqs or pages + running > batch.pages_left:
            return False
        self._waiting.admit(request)
        insort(self._running, request, key=by_age)
        batch.pages_left -= pages
        batch.new_pages[request] = pages
        batch.run(request)
        return True

    def _assign_pages(self, batch: _Batch, plan: StepPlan) -> None:
        fresh = iter(self._slots.take_kv(sum(batch.new_pages.values()), plan, busy=bool(self._running)))
        for request, pages in batch.new_pages.items():
            request.pages = request.pages + array("i", islice(fresh, pages))
        if moved := dict(plan.moves.get("kv", ())):
            for request in self._running:
                if not moved.keys().isdisjoint(request.pages):
                    request.pages = array("i", [moved.get(page, page) for page in request.pages])

    def _write_spans(self, batch: _Batch, plan: StepPlan) -> None:
        sampling: list[Request] = []
        for request, tokens in chain(zip(batch.singles, repeat(1)), batch.chunks):
            span = request.advance(tokens, len(sampling))
            plan.spans.append(span)
            if not span.unread:
                sampling.append(request)
        if sampling:
            self._uncommitted.append((plan, sampling))

    def _release(self, request: Request) -> None:
        """Steps that are already planned may still use the pages: they run before any later owner's."""
        del self._running[bisect_left(self._running, request.arrival, key=by_age)]
        self._allocator.free("kv", request.pages)
        request.pages = array("i")
        request.computed = 0

    def _finish(self, request: Request) -> None:
        del self._requests[request.request_id]
        if request.pages:
            self._release(request)
        elif request.known < request.limit:
            self._waiting.remove(request)
