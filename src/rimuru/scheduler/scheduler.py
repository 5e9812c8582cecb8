"""Chooses each step's tokens and pages, while the step before may still be running."""

from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat

from rimuru.errors import RequestError
from rimuru.images import PromptImage
from rimuru.memory.adjuster import Adjuster
from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.memory.geometry import NO_STATE, StateSize
from rimuru.memory.levels import require
from rimuru.memory.shares import ExpertCounts
from rimuru.sampling import SamplingParams, check_max_tokens
from rimuru.scheduler.admission import Batcher
from rimuru.scheduler.batch import ScheduledBatch
from rimuru.scheduler.cache_manager import CacheManager
from rimuru.scheduler.plan import Sampled, StepPlan, Upcoming
from rimuru.scheduler.policy.governor import Governor
from rimuru.scheduler.prefix.cache import PrefixCache
from rimuru.scheduler.prefix.entries import EntryStore
from rimuru.scheduler.prefix.host_tier import HostTier
from rimuru.scheduler.request import Request, check_length
from rimuru.scheduler.running import RunningQueue
from rimuru.scheduler.shares import Shares
from rimuru.scheduler.slots import ExpertSlots
from rimuru.scheduler.speculation.settling import sampling_spans, settle, settle_end
from rimuru.scheduler.speculation.speculator import Speculator
from rimuru.scheduler.waiting import WaitingQueue, by_age
from rimuru.utils.token_ids import packed_ids

MAX_SHARED_STEP_PAGES = 1 << 22  # entries in one step's page lists, where requests share pages


@dataclass(frozen=True)
class BatchLimits:
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int | None


class Scheduler:
    """A running request holds the pages for all its known tokens. It advances in every step, unless it lags
    or waits for room for a whole image.

    Unless it is paused, the oldest of them is never preempted. It fits the pool alone, so every request ends.
    """

    def __init__(
        self,
        allocator: Allocator,
        experts: ExpertCounts,
        adjuster: Adjuster,
        limits: BatchLimits,
        *,
        state: StateSize = NO_STATE,
        prefix_caching: bool = False,
        host: Allocator | None = None,
        governor: Governor | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """`host` hands out the pages of the host tier. With no `governor`, experts always yield."""
        self._allocator = allocator
        self.governor, self.speculator = governor, speculator
        self._limits = limits
        self._page_tokens = allocator.geometry.kv_tokens
        self._slots = ExpertSlots(allocator, experts, adjuster, state)
        most = min(self._slots.max_requests, limits.max_num_batched_tokens)
        self.max_running = min(most, limits.max_num_seqs or most)
        self._shares = Shares(self._slots.max_kv_pages, self.max_running)
        tier = HostTier(host or Allocator(allocator.geometry, 0))
        self._store = EntryStore(allocator, tier, state.most > 0, self._shares.pages_of)
        self._manager = CacheManager(allocator, self._slots, self._store)
        self._prefixes = PrefixCache(allocator, self._store, self._manager, state, prefix_caching)
        self._requests: dict[str, Request] = {}  # the unfinished ones
        self._waiting = WaitingQueue(self._shares)
        self._uncommitted: deque[tuple[StepPlan, list[Request]]] = deque()  # with those they sample for
        self._has_drafts = False  # whether the latest of those has
        self._arrivals = count()
        self.permanent_pages = list(self._slots.permanent)
        self.initial_slots = list(self._slots.slots)
        self.max_kv_pages = max_step_pages = self._slots.max_kv_pages
        self.pool_tokens = self.max_kv_pages * self._page_tokens
        self.cached_page_tokens = self._page_tokens if prefix_caching else 0
        if prefix_caching:
            longest = -(-min(limits.max_model_len, self.pool_tokens) // self._page_tokens)
            max_step_pages = max(max_step_pages, min(self.max_running * (longest + 1), MAX_SHARED_STEP_PAGES))
        self._running = RunningQueue(
            waiting=self._waiting,
            shares=self._shares,
            slots=self._slots,
            store=self._store,
            manager=self._manager,
            prefixes=self._prefixes,
            governor=governor,
            state=state,
            page_tokens=self._page_tokens,
            max_running=self.max_running,
            max_step_pages=max_step_pages,
        )
        self._batcher = Batcher(self._running, prefix_caching)

    @property
    def max_step_pages(self) -> int:
        return self._running.max_step_pages

    @property
    def preemptions(self) -> int:
        return self._running.preemptions

    @property
    def busy(self) -> bool:
        return len(self._requests) > len(self._running.paused) or bool(self._running.requests)

    @property
    def is_shared(self) -> bool:
        return self._running.is_shared

    @property
    def num_running(self) -> int:
        return len(self._running.requests)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def slot_count(self) -> int:
        return self._running.slot_count

    @property
    def kv_usage(self) -> float:
        return (len(self._allocator.held("kv")) - self._store.idle_kv) / self.max_kv_pages

    @property
    def host_tier_bytes(self) -> int:
        return self._store.tier.held_bytes

    def pool_bytes(self) -> dict[str, int]:
        """By `HOLDERS`. A cached page counts as KV while a request uses it, and tails count as free."""
        allocator, store = self._allocator, self._store
        taken = {"experts": self._slots.held_bytes}
        state_pages = store.idle_state_pages
        for kind, idle in zip(REQUEST_KINDS, (store.idle_kv, state_pages, state_pages), strict=True):
            taken[kind] = allocator.held_bytes(kind) - idle * allocator.page_bytes(kind)
        taken["prefix"] = store.idle_bytes
        return {**taken, "staging": 0, "free": allocator.total_bytes - sum(taken.values())}

    def add(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        seed: int,
        end_tokens: frozenset[int],
        images: tuple[PromptImage, ...] = (),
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
            tokens=packed_ids(prompt),
            prompt_length=len(prompt),
            images=images,
            num_tokens=len(prompt),
            root=self._prefixes.root(params.cache_salt),
            holder=self._store.holders.of(params.origin),
        )
        if params.prompt_logprobs is not None:
            request.skippable = 0
        self._requests[request_id] = request
        self._shares.join(request.arrival, params)
        self._running.enqueue(request)

    def abort(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)

    def pause(self, request_id: str, paused: bool) -> None:
        """A paused request is preempted, and waits outside the queue until it is resumed."""
        request = self._requests.get(request_id)
        if request is None or paused == (request in self._running.paused):
            return
        self._running.paused ^= {request}
        if request.is_waiting and paused:
            self._waiting.remove(request)
        elif request.is_waiting:
            self._running.enqueue(request)

    def may_run_ahead(self) -> bool:
        """Whether a step can be planned while it is unknown how many of the last one's drafts were right.

        Every request must simply go on, since one that starts, ends or is preempted needs its exact position.
        """
        assert self.speculator is not None
        running = self._running.requests
        return (
            not (self.speculator.needs_tokens or self._waiting or self._running.paused)
            and all(request.decodes and request.num_tokens < request.limit for request in running)
            and self._running.can_all_grow()
            and self._running.outcast() is None
        )

    def schedule(self, lagging: Container[str] = (), undrafted: Container[str] = ()) -> StepPlan:
        """The next step. At most one earlier plan with spans may be uncommitted.

        If that one has drafts, `may_run_ahead` must hold. They then count as right until it is committed.
        The `lagging` requests keep their pages, but decode no token in it. The `undrafted` get no drafts.
        """
        if len(self._uncommitted) > 1:
            raise RuntimeError("Two steps are uncommitted: commit the older before planning a third")
        running = self._running
        for request in [each for each in running.requests if each.num_tokens == each.limit]:
            running.release(request)  # its last token is on the way, and needs no KV
        plan, preemptions = StepPlan(), running.preemptions
        if running.paused:
            for request in [each for each in running.requests if each in running.paused]:
                running.preempt(request)
        is_verifying = self._uncommitted and self._has_drafts
        if not is_verifying and (outcast := running.outcast()) is not None:
            running.preempt(outcast)  # only one, since its pages take some steps to reach experts
        running.grow(plan)
        batch = self._batcher.choose(self._limits.max_num_batched_tokens, plan, lagging, preemptions)
        if self.speculator is not None:
            self._speculate(self.speculator, batch, plan, undrafted)
        self._manager.trim()
        slots = self._manager.wanted_slots(plan, busy=bool(running.requests))
        self._manager.tidy(slots, running.requests, plan)
        self._write_spans(batch, plan)
        self._slots.resize(slots, plan)
        self._prefixes.finish_step(plan)
        if self.governor is not None and batch.chunks:
            prompt_tokens = sum(tokens for _, tokens in batch.chunks)
            plan.streams = self.governor.streams(len(batch.singles), prompt_tokens, self.slot_count)
        return plan

    def upcoming(self) -> list[Upcoming]:
        """A guess at the prompts of the step after the last that was planned."""
        return self._batcher.foresee(self._limits.max_num_batched_tokens)

    def commit(
        self, plan: StepPlan, tokens: list[int], non_finite: Container[int] = (), accepted: Sequence[int] = ()
    ) -> list[Sampled]:
        """Takes one token for each of the plan's sampling spans. Plans are committed in order.

        A plan with drafts has a token for each row instead, and says how many of each span's were `accepted`.

        The tokens at the `non_finite` indices mean nothing. Such a one is returned if its request has failed.
        """
        if not tokens and not any(span.samples for span in plan.spans):
            return []
        if not self._uncommitted or self._uncommitted[0][0] is not plan:
            raise RuntimeError("This plan is not the oldest uncommitted one")
        _, requests = self._uncommitted.popleft()
        speculator, draws = self.speculator, list(enumerate(requests))
        is_ahead = self._uncommitted and (accepted or self._has_drafts)
        later = sampling_spans(*self._uncommitted[0]) if is_ahead else {}
        if speculator and accepted:
            draws = settle(speculator, sampling_spans(plan, requests), tokens, accepted, later)
        sampled = []
        for index, request in draws:
            token = tokens[index]
            # By identity: the id of a request that has ended may already belong to a new one.
            if self._requests.get(request.request_id) is not request:
                continue
            if index in non_finite:
                if not self._restart(request):
                    sampled.append(Sampled(index, request.request_id, token, None))
                continue
            if request.suspects:
                self._prefixes.discard(request.suspects)
                request.suspects = ()
            reason = request.accept(token)
            sampled.append(Sampled(index, request.request_id, token, reason, request.cached_tokens or 0))
            if reason:
                if speculator:
                    settle_end(speculator, request, later.get(request))
                self._finish(request)
        return sampled

    def start_over(self) -> None:
        """Forgets uncommitted plans and all cached prefixes. Requests go on from their committed tokens."""
        self._uncommitted.clear()
        for request in list(self._waiting):
            self._waiting.remove(request)
        for request in list(self._running.requests):
            self._running.release(request)
        for root in {*self._prefixes.roots.values(), *(request.root for request in self._requests.values())}:
            self._prefixes.discard(list(root.children.values()))
        for request in self._requests.values():
            request.num_tokens = len(request.tokens)
            if request.params.prompt_logprobs is not None and request.num_tokens == request.prompt_length:
                request.skippable = 0
            if request not in self._running.paused:
                self._running.enqueue(request)

    def check(self) -> None:
        """Raises `AssertionError` unless the requests, the cache, the slots and the allocators agree."""
        self._allocator.check()
        self._slots.check()
        roots = {*self._prefixes.roots.values(), *(request.root for request in self._requests.values())}
        pins = Counter(entry for request in self._running.requests for entry in request.path)
        entries = self._store.check(roots, pins)
        pages = [page for entry in entries for page in entry.pool]
        for request in self._running.requests:
            shared = [entry.pool[0] for entry in request.path]
            require(request.pages[: len(shared)].tolist() == shared, "a request reads the pages that it pins")
            pages += [*request.pages[len(shared) :], *(request.state or ())]
        held = [page for kind in REQUEST_KINDS for page in self._allocator.held(kind)]
        require(sorted(pages) == sorted(held), "a page belongs to one request or one cached entry")
        require(self._manager.fits(0), "requests stay within the policy's share")
        listed = sum(len(request.pages) for request in self._running.requests)
        require(listed <= self.max_step_pages, "page lists stay within their bound")
        unfinished = sorted(self._requests.values(), key=by_age)
        running = [request for request in unfinished if request.pages]
        waiting = [each for each in unfinished if each.is_waiting and each not in self._running.paused]
        require(running == self._running.requests, "a request is running if it holds pages")
        require(waiting == list(self._waiting), "any other that has tokens to run is waiting")
        require(self._waiting.tokens == sum(each.remainder for each in waiting), "its tokens are counted")
        self._shares.check(list(map(by_age, waiting)), {each.arrival: len(each.pages) for each in running})
        for request in unfinished:
            require(
                request.num_computed_tokens <= len(request.pages) * self._page_tokens,
                "computed tokens have pages",
            )
            require(
                request.num_computed_tokens < request.num_tokens <= request.limit, "token counts are in order"
            )

    def _restart(self, request: Request) -> bool:
        """Ends a request whose logits were not finite. Returns whether it gets one more try, on its own.

        A NaN reaches the tokens before it in its pass, since a masked weight of zero does not cancel it. So
        no page that this request wrote can be trusted, and the fault may lie in one that another wrote.
        """
        paused, shared = request in self._running.paused, self._prefixes.is_shared(request)
        self._finish(request)
        self._prefixes.discard(request.written)
        if shared:
            self._requests[request.request_id] = again = request.restarted()
            self._shares.join(again.arrival, again.params)
            self._running.enqueue(again)
            self.pause(again.request_id, paused)
        return shared

    def _speculate(
        self, speculator: Speculator, batch: ScheduledBatch, plan: StepPlan, undrafted: Container[str]
    ) -> None:
        requests = batch.singles
        may_draft = requests and not batch.chunks and speculator.has_room(len(requests))
        if not (may_draft and all(request.decodes for request in requests)):
            speculator.skip()
            return
        batch.drafts, plan.draft_passes = speculator.propose(requests, self.slot_count, undrafted)
        for request in requests if plan.draft_passes else batch.drafts:
            self._running.fit_drafts(request, batch.drafts.get(request, []), plan)

    def _write_spans(self, batch: ScheduledBatch, plan: StepPlan) -> None:
        sampling: list[Request] = []
        for request, tokens in chain(zip(batch.singles, repeat(1)), batch.chunks):
            span = request.advance(tokens, len(sampling))
            if batch.drafts and (drafts := batch.drafts.get(request)):
                request.add_drafts(span, drafts)
            plan.spans.append(span)
            if tokens > 1:
                self._prefixes.record(request, span, len(self._running.requests), plan)
            if not span.unread:
                sampling.append(request)
        if sampling:
            self._uncommitted.append((plan, sampling))
            self._has_drafts = any(batch.drafts.values())

    def _finish(self, request: Request) -> None:
        del self._requests[request.request_id]
        if request.pages:
            self._running.release(request)
        elif request.is_waiting and request not in self._running.paused:
            self._waiting.remove(request)
        self._running.paused.discard(request)
        self._shares.leave(request.arrival)
        self._prefixes.forget(request)
