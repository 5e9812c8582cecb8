"""Chooses each step's tokens and pages, while the step before may still be running."""

from array import array
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, repeat

from rimuru.errors import RequestError
from rimuru.images import PromptImage, overlapping
from rimuru.memory.adjuster import Adjuster
from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.memory.geometry import NO_STATE, StateSize
from rimuru.memory.levels import require
from rimuru.memory.shares import ExpertCounts
from rimuru.sampling import SamplingParams, check_max_tokens
from rimuru.scheduler.cache_manager import CacheManager
from rimuru.scheduler.plan import Sampled, StepPlan
from rimuru.scheduler.policy.governor import BatchStats, Governor
from rimuru.scheduler.prefix import bundles, snapshots
from rimuru.scheduler.prefix.cache import Hit, PrefixCache
from rimuru.scheduler.prefix.entries import EntryStore
from rimuru.scheduler.prefix.host_tier import HostTier
from rimuru.scheduler.request import Request, check_length
from rimuru.scheduler.shares import Shares
from rimuru.scheduler.slots import ExpertSlots
from rimuru.scheduler.speculation.settling import sampling_spans, settle, settle_end
from rimuru.scheduler.speculation.speculator import Speculator
from rimuru.scheduler.waiting import OVERTAKING_SHARE, WaitingQueue, by_age

MAX_SHARED_STEP_PAGES = 1 << 22  # entries in one step's page lists, where requests share pages
_MAX_DEFERRED = 256  # in one step, so that no step scans a long queue
_MAX_PROMPTS = 4  # of one key that are read side by side
_TURN_SHARE = 8  # a turn has at most one part in this many of a step's tokens to compute


@dataclass(frozen=True)
class BatchLimits:
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int | None


@dataclass(slots=True)
class _Batch:
    """The tokens of a step that is being put together."""

    tokens_left: int
    singles: list[Request] = field(default_factory=list)  # each runs one token
    chunks: list[tuple[Request, int]] = field(default_factory=list)  # each runs that many
    prefilling: list[Request] = field(default_factory=list)  # running, and yet to be given tokens
    deferred: list[Request] = field(default_factory=list)  # out of the queue while it computes their prefix
    snapshot_pages: int = 0  # state pages for which room is kept
    drafts: dict[Request, list[int]] = field(default_factory=dict)  # of singles
    withheld: int = 0  # tokens of the step's room that only an image which cannot be cut may take

    def limit(self, tokens: int) -> None:
        self.withheld += self.tokens_left - tokens
        self.tokens_left = tokens

    def run_prefilling(self) -> None:
        """They get equal parts, and what a short one leaves goes to the longer ones."""
        # One that needs a whole image goes first, while there is room, or the others could starve it.
        self.prefilling.sort(key=lambda request: (not request.step_size(1, 1), -request.num_uncomputed))
        while self.prefilling:
            parts = len(self.prefilling)
            self.run(self.prefilling.pop(), parts)

    def run(self, request: Request, parts: int = 1) -> None:
        tokens = min(request.num_uncomputed, self.tokens_left // parts)
        start = request.num_computed_tokens
        if request.images:  # it leaves a token for each prompt that is yet to be given any
            tokens = request.step_size(tokens, self.tokens_left + self.withheld - len(self.prefilling))
            if not 0 < tokens <= self.tokens_left - len(self.prefilling):
                self.limit(tokens + len(self.prefilling))
        self.tokens_left -= tokens
        if tokens == 1 and not any(overlapping(request.images, start, start + 1)):
            self.singles.append(request)
        elif tokens:
            self.chunks.append((request, tokens))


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
        self._state = state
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
        self._running: list[Request] = []  # oldest first
        self._waiting = WaitingQueue(self._shares)
        self._paused: set[Request] = set()  # these leave the device at the next step, and the queue at once
        self._uncommitted: deque[tuple[StepPlan, list[Request]]] = deque()  # with those they sample for
        self._arrivals = count()
        self._was_short = False  # whether the last step was cut short for a turn
        self.permanent_pages = list(self._slots.permanent)
        self.initial_slots = list(self._slots.slots)
        self.max_kv_pages = self._slots.max_kv_pages
        self.pool_tokens = self.max_kv_pages * self._page_tokens
        self.cached_page_tokens = self._page_tokens if prefix_caching else 0
        self.max_step_pages = self.max_kv_pages
        if prefix_caching:
            longest = -(-min(limits.max_model_len, self.pool_tokens) // self._page_tokens)
            shared = min(self.max_running * (longest + 1), MAX_SHARED_STEP_PAGES)
            self.max_step_pages = max(self.max_kv_pages, shared)
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return len(self._requests) > len(self._paused) or bool(self._running)

    @property
    def is_shared(self) -> bool:
        """Whether requests have ever come from several origins."""
        return self._store.holders.are_several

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
        prompt: list[int],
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
            tokens=array("i", prompt),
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
        self._enqueue(request)

    def abort(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)

    def pause(self, request_id: str, paused: bool) -> None:
        """A paused request is preempted, and waits outside the queue until it is resumed."""
        request = self._requests.get(request_id)
        if request is None or paused == (request in self._paused):
            return
        self._paused ^= {request}
        if request.is_waiting and paused:
            self._waiting.remove(request)
        elif request.is_waiting:
            self._enqueue(request)

    def may_run_ahead(self) -> bool:
        """Whether a step can be planned while it is unknown how many of the last one's drafts were right.

        Every request must simply go on, since one that starts, ends or is preempted needs its exact position.
        """
        assert self.speculator is not None
        running = self._running
        return (
            not (self.speculator.needs_tokens or self._waiting or self._paused)
            and all(request.decodes and request.num_tokens < request.limit for request in running)
            and self._can_grow(len(running), len(running) * self._state.grows, self._sheltered())
            and self._outcast() is None
        )

    def schedule(self, lagging: Container[str] = (), undrafted: Container[str] = ()) -> StepPlan:
        """The next step. At most one earlier plan with spans may be uncommitted.

        If that one has drafts, `may_run_ahead` must hold. They then count as right until it is committed.
        The `lagging` requests keep their pages, but decode no token in it. The `undrafted` get no drafts.
        """
        if len(self._uncommitted) > 1:
            raise RuntimeError("Two steps are uncommitted: commit the older before planning a third")
        for request in [request for request in self._running if request.num_tokens == request.limit]:
            self._release(request)  # its last token is on the way, and needs no KV
        plan, preemptions = StepPlan(), self.preemptions
        for request in [each for each in self._running if each in self._paused] if self._paused else ():
            self._preempt(request)
        if not (self._uncommitted and self._uncommitted[0][0].verifies):
            self._heed_governor()
        self._grow_running(plan)
        batch = self._choose_tokens(plan, lagging, preemptions)
        if self.speculator is not None:
            self._speculate(self.speculator, batch, plan, undrafted)
        self._manager.trim()
        slots = self._manager.wanted_slots(plan, busy=bool(self._running))
        self._manager.tidy(slots, self._running, plan)
        self._write_spans(batch, plan)
        self._slots.resize(slots, plan)
        self._prefixes.finish_step(plan)
        if self.governor is not None and batch.chunks:
            prompt_tokens = sum(tokens for _, tokens in batch.chunks)
            plan.streams = self.governor.streams(len(batch.singles), prompt_tokens, self.slot_count)
        return plan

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
        later = sampling_spans(*self._uncommitted[0]) if speculator and self._uncommitted else {}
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
        for request in list(self._running):
            self._release(request)
        for root in {*self._prefixes.roots.values(), *(request.root for request in self._requests.values())}:
            self._prefixes.discard(list(root.children.values()))
        for request in self._requests.values():
            request.num_tokens = len(request.tokens)
            if request.params.prompt_logprobs is not None and request.num_tokens == request.prompt_length:
                request.skippable = 0
            if request not in self._paused:
                self._enqueue(request)

    def check(self) -> None:
        """Raises `AssertionError` unless the requests, the cache, the slots and the allocators agree."""
        self._allocator.check()
        self._slots.check()
        roots = {*self._prefixes.roots.values(), *(request.root for request in self._requests.values())}
        entries = self._store.check(roots, Counter(e for request in self._running for e in request.path))
        pages = [page for entry in entries for page in entry.pool]
        for request in self._running:
            shared = [entry.pool[0] for entry in request.path]
            require(request.pages[: len(shared)].tolist() == shared, "a request reads the pages that it pins")
            pages += [*request.pages[len(shared) :], *(request.state or ())]
        held = [page for kind in REQUEST_KINDS for page in self._allocator.held(kind)]
        require(sorted(pages) == sorted(held), "a page belongs to one request or one cached entry")
        require(self._manager.fits(0), "requests stay within the policy's share")
        listed = sum(len(request.pages) for request in self._running)
        require(listed <= self.max_step_pages, "page lists stay within their bound")
        unfinished = sorted(self._requests.values(), key=by_age)
        running = [request for request in unfinished if request.pages]
        waiting = [request for request in unfinished if request.is_waiting and request not in self._paused]
        require(running == self._running, "a request is running if it holds pages")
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

    def _enqueue(self, request: Request) -> None:
        self._waiting.push(request, request.num_tokens - self._prefixes.match(request).tokens)

    def _restart(self, request: Request) -> bool:
        """Ends a request whose logits were not finite. Returns whether it gets one more try, on its own.

        A NaN reaches the tokens before it in its pass, since a masked weight of zero does not cancel it. So
        no page that this request wrote can be trusted, and the fault may lie in one that another wrote.
        """
        paused, shared = request in self._paused, self._prefixes.is_shared(request)
        self._finish(request)
        self._prefixes.discard(request.written)
        if shared:
            self._requests[request.request_id] = again = request.restarted()
            self._shares.join(again.arrival, again.params)
            self._enqueue(again)
            self.pause(again.request_id, paused)
        return shared

    def _heed_governor(self) -> None:
        """Preempts one request at most, since the pages that it leaves take some steps to reach experts."""
        if (victim := self._outcast()) is not None:
            self._preempt(victim)

    def _outcast(self) -> Request | None:
        """Sets the quota of cached prefixes, and gives any request that the governor would then not keep."""
        if (governor := self.governor) is None or not governor.rations:
            return None
        self._manager.set_quota(governor.prefix_bytes, governor.trust_in_prefixes, bool(self._running))
        if len(self._running) > 1 and not governor.keeps(self._batch_stats(victim := self._victim())):
            return victim
        return None

    def _victim(self) -> Request:
        return self._find_running(self._shares.victim())

    def _find_running(self, arrival: int) -> Request:
        return self._running[bisect_left(self._running, arrival, key=by_age)]

    def _batch_stats(self, request: Request) -> BatchStats:
        """The running requests, with this one whether it runs or not."""
        manager, slot_bytes = self._manager, self._slots.slot_bytes
        own = -(-request.num_tokens // self._page_tokens), self._state.pages(request.num_tokens)
        joins = not request.pages
        more = own if joins else (0, 0)
        slots = manager.slots_beside(*more)
        return BatchStats(
            requests=len(self._running) + joins,
            tokens=(self._shares.root.pages + more[0]) * self._page_tokens,
            slots=slots,
            taken=(manager.request_bytes() + manager.size(*more)) / slot_bytes,
            taken_by_one=manager.size(*own) / slot_bytes,
            displaces=slots < self._slots.most,
        )

    def _preempt(self, request: Request) -> None:
        self._release(request, preempted=True)
        if request not in self._paused:
            self._enqueue(request)
        self.preemptions += 1

    def _grow_running(self, plan: StepPlan) -> None:
        """Gives a page to each running request that has outgrown its own, and preempts until those fit."""
        page_tokens = self._page_tokens
        # Each knows one token more than at the last step, at most.
        growing = [
            request for request in self._running if request.num_tokens > len(request.pages) * page_tokens
        ]
        spare = self._sheltered()
        filling = list(filter(self._outgrows_state, self._running)) if self._state.grows else []
        while (growing or filling) and not self._can_grow(len(growing), len(filling), spare):
            if (victim := self._victim()) in growing:
                growing.remove(victim)
            if victim in filling:
                filling.remove(victim)
            self._preempt(victim)
        if not (growing or filling):
            return
        if (fresh := self._manager.take(len(growing), len(filling), plan)) is None:
            self._manager.tidy(0, self._running, plan)
            fresh = self._manager.take(len(growing), len(filling), plan)
        assert fresh is not None
        for request, page in zip(growing, fresh.kv, strict=True):
            request.pages = request.pages + array("i", [page])
        if growing:
            self._shares.grow(list(map(by_age, growing)))
        for request, ssm, conv in zip(filling, fresh.ssm, fresh.conv, strict=True):
            request.state = array("i", bundles.grown(request.state or (), [ssm], [conv]))

    def _sheltered(self) -> int:
        return self._manager.shelter(self._shares.busiest_key()) if self.is_shared else 0

    def _can_grow(self, kv: int, state_pages: int, spare: int) -> bool:
        return self._manager.fits(kv + spare * (len(self._running) > 1), state_pages) and self._may_list(kv)

    def _outgrows_state(self, request: Request) -> bool:
        return self._state.pages(request.num_tokens) > bundles.state_pages(request.state or ())

    def _may_list(self, pages: int) -> bool:
        return self._shares.root.pages + pages <= self.max_step_pages

    def _choose_tokens(self, plan: StepPlan, lagging: Container[str], preemptions: int) -> _Batch:
        """Decoding requests first, then claims, then short prompts within their share, then prompts by turn.

        A request is admitted only into a step with a token to spare, so no more run than a step has tokens.
        Only claims are admitted once the count of `preemptions` has grown.
        """
        batch = _Batch(self._limits.max_num_batched_tokens)
        singles, prefilling = batch.singles, batch.prefilling
        for request in self._running:
            if request.num_tokens - request.num_computed_tokens == 1:
                singles.append(request)
            else:
                prefilling.append(request)
        batch.tokens_left -= len(singles)
        if self.governor is not None and self.is_shared and singles:
            coming = min(batch.tokens_left, self._waiting.tokens) // self._page_tokens
            slots = min(self.slot_count, self._manager.slots_beside(coming, 0))
            batch.limit(max(self.governor.most_shared_tokens(batch.tokens_left, slots), len(prefilling)))
        if admit := not plan.moves:
            self._was_short = self._shorten(batch, self._serve_claims(batch, plan))
            admit = self.preemptions == preemptions and not self._was_short
        if lagging:
            batch.singles = [request for request in singles if request.request_id not in lagging]
        reserved = max(batch.tokens_left - batch.tokens_left // OVERTAKING_SHARE, len(prefilling))
        while admit and (short := self._waiting.overtaker(batch.tokens_left - reserved)):
            if not self._admit_or_backfill(short, batch, plan, batch.tokens_left - reserved):
                break
        batch.run_prefilling()
        while admit and batch.tokens_left and self._waiting:
            if not self._admit_or_backfill(head := self._waiting.head, batch, plan, head.num_tokens):
                break
        for request in batch.deferred:
            self._waiting.push(request, request.remainder)
        return batch

    def _speculate(
        self, speculator: Speculator, batch: _Batch, plan: StepPlan, undrafted: Container[str]
    ) -> None:
        """Drafts get pages only where no request goes short for them, and are cut to the pages at hand."""
        requests = batch.singles
        if batch.chunks or not requests or not all(request.decodes for request in requests):
            speculator.skip()
            return
        batch.drafts, plan.draft_passes = speculator.propose(requests, self.slot_count, undrafted)
        for request in requests if plan.draft_passes else batch.drafts:
            drafts = batch.drafts.get(request, [])
            verified = request.num_tokens + len(drafts)
            reach = min(verified + max(plan.draft_passes - 1, 0), request.limit)
            kv = max(-(-reach // self._page_tokens) - len(request.pages), 0)
            state = max(self._state.pages(verified) - bundles.state_pages(request.state or ()), 0)
            if (kv or state) and not self._extend(request, kv, state, plan):
                del drafts[0 if state else len(request.pages) * self._page_tokens - request.num_tokens :]

    def _extend(self, request: Request, kv: int, state_pages: int, plan: StepPlan) -> bool:
        others = len(self._running)
        if (
            plan.moves
            or not self._may_list(kv + others)
            or not self._manager.fits(kv + others, state_pages + others * self._state.grows)
            or (fresh := self._manager.take(kv, state_pages, plan)) is None
        ):
            return False
        if kv:
            request.pages = request.pages + array("i", fresh.kv)
            self._shares.grow([request.arrival] * kv)
        if state_pages:
            request.state = array("i", bundles.grown(request.state or (), fresh.ssm, fresh.conv))
        return True

    def _serve_claims(self, batch: _Batch, plan: StepPlan) -> list[Request]:
        """A request whose share is behind another's waits neither for that one's prompts nor for its replies.

        Once one has found no room, only those that may take another's row pass it, or it could starve.
        """
        shares, is_blocked = self._shares, False
        admitted: list[Request] = []  # their pages are in the plan, so they cannot give way
        for arrival in shares.claimants():
            request = self._waiting.by_arrival[arrival]
            origin, reading = request.params.origin, [each.params.origin for each in batch.prefilling]
            if (
                origin in reading
                or sum(each.key == origin.key for each in reading) >= _MAX_PROMPTS
                or (is_blocked and shares.victim_for_row(arrival) is None)
                or self._prefixes.awaits(request, self._prefixes.match(request), batch.prefilling)
            ):
                continue
            if self._claim(request, batch, plan, admitted):
                admitted.append(request)
                batch.prefilling.append(request)
            else:
                is_blocked = True
        return admitted

    def _shorten(self, batch: _Batch, claims: list[Request]) -> bool:
        """Gives no prompt more tokens than a turn needs, where a full step would be long. Returns whether.

        It never does so twice running, so the other prompts keep at least every second step.
        """
        most = self._limits.max_num_batched_tokens // _TURN_SHARE
        left = (each.num_uncomputed for each in claims if self._shares.is_turn(each.arrival))
        turn = max((tokens for tokens in left if tokens <= most), default=0)
        if self._was_short or not turn or self.governor is None:
            return False
        wanted = self._waiting.tokens + sum(each.num_uncomputed for each in batch.prefilling)
        if not self.governor.is_long(len(batch.singles), min(wanted, batch.tokens_left), self.slot_count):
            return False
        batch.limit(min(batch.tokens_left, turn * len(batch.prefilling)))
        return True

    def _claim(self, request: Request, batch: _Batch, plan: StepPlan, admitted: list[Request]) -> bool:
        """Taking another's row leaves the step as large as it was, so the governor is not asked again."""
        shares, arrival, pages = self._shares, request.arrival, -(-request.num_tokens // self._page_tokens)
        has_row = batch.tokens_left > len(batch.prefilling) and self._has_row(request)
        if not (has_row or self._displace(shares.victim_for_row(arrival), batch, admitted)):
            return False
        # A hybrid's next turn needs the snapshot that this one leaves, which a full pool would go without.
        if self.cached_page_tokens and request.num_tokens >= snapshots.MIN_TOKENS:
            batch.snapshot_pages += shares.is_turn(arrival) * self._state.pages(request.num_tokens)
        while True:
            victim = shares.victim_for_pages(arrival, pages, lambda each: len(self._find_running(each).pages))
            if (
                self._may_list(pages + len(self._running))
                and (victim is None or self._leaves_snapshots(batch, request))
                and self._start(request, self._prefixes.match(request), plan, spare=0)
            ):
                return True
            if self._manager.is_scattered or not self._displace(victim, batch, admitted):
                return False

    def _leaves_snapshots(self, batch: _Batch, request: Request) -> bool:
        """Whether those of this step's turns would fit beside one more request."""
        kv = -(-request.num_tokens // self._page_tokens) + len(self._running) + 1
        state_pages = batch.snapshot_pages + self._state.pages(request.num_tokens)
        return not batch.snapshot_pages or self._manager.fits(kv, state_pages)

    def _displace(self, arrival: int | None, batch: _Batch, admitted: list[Request]) -> bool:
        if arrival is None or (victim := self._find_running(arrival)) in admitted:
            return False
        if victim in batch.prefilling:
            batch.prefilling.remove(victim)
        else:
            batch.singles.remove(victim)
            batch.tokens_left += 1
        self._preempt(victim)
        return True

    def _admit_or_backfill(self, request: Request, batch: _Batch, plan: StepPlan, max_remainder: int) -> bool:
        if self._admit(request, batch, plan, max_remainder):
            return True
        small = self._waiting.backfill(self._running)
        return small is not None and small is not request and self._admit(small, batch, plan, max_remainder)

    def _admit(self, request: Request, batch: _Batch, plan: StepPlan, max_remainder: int) -> bool:
        """Takes a request out of the queue, to run or to be deferred. Returns False if it stays there."""
        running, pages = len(self._running), -(-request.num_tokens // self._page_tokens)
        if not (self._may_list(pages + running) and self._has_row(request)):
            return False
        if running and not self._leaves_snapshots(batch, request):
            return False
        hit = self._prefixes.match(request)
        if (remainder := request.num_tokens - hit.tokens) != request.remainder:
            self._waiting.remove(request)
            self._waiting.push(request, remainder)
        if remainder > max_remainder or len(batch.deferred) == _MAX_DEFERRED:
            return False
        if self._prefixes.awaits(request, hit, (leader for leader, _ in batch.chunks)):
            self._waiting.remove(request)
            batch.deferred.append(request)
            return True
        spare = self._manager.shelter(request.params.origin.key)
        if not self._start(request, hit, plan, spare if running else 0):
            return False
        batch.run(request)
        return True

    def _has_row(self, request: Request) -> bool:
        if len(self._running) == self.max_running:
            return False
        if self.governor is None or not self._running:
            return True
        return self.governor.admits(self._batch_stats(request), request.cached_tokens is not None)

    def _start(self, request: Request, hit: Hit, plan: StepPlan, spare: int) -> bool:
        """Gives a waiting request its pages, if that leaves so many to `spare`."""
        is_new = request.cached_tokens is None
        if not self._prefixes.acquire(request, hit, len(self._running) + spare, plan):
            return False
        if self.governor is not None and is_new:
            self._note_reuse(self.governor, request)
        self._waiting.admit(request)
        insort(self._running, request, key=by_age)
        self._shares.start(request.arrival, len(request.pages))
        return True

    def _note_reuse(self, governor: Governor, request: Request) -> None:
        """Pages that another running request reads too would be there without any quota."""
        pages = len(request.path) - bisect_left(request.path, True, key=lambda entry: entry.pins == 1)
        if pages:
            size = self._manager.size(pages, self._state.pages(request.num_computed_tokens))
            governor.note_hit(pages * self._page_tokens, size, self.slot_count, self._manager.tier_shortfall)

    def _write_spans(self, batch: _Batch, plan: StepPlan) -> None:
        sampling: list[Request] = []
        for request, tokens in chain(zip(batch.singles, repeat(1)), batch.chunks):
            span = request.advance(tokens, len(sampling))
            if batch.drafts and (drafts := batch.drafts.get(request)):
                request.add_drafts(span, drafts)
            plan.spans.append(span)
            if tokens > 1:
                self._prefixes.record(request, span, len(self._running), plan)
            if not span.unread:
                sampling.append(request)
        if sampling:
            self._uncommitted.append((plan, sampling))

    def _release(self, request: Request, preempted: bool = False) -> None:
        del self._running[bisect_left(self._running, request.arrival, key=by_age)]
        self._shares.stop(request.arrival, len(request.pages))
        self._prefixes.release(request, preempted)

    def _finish(self, request: Request) -> None:
        del self._requests[request.request_id]
        if request.pages:
            self._release(request)
        elif request.is_waiting and request not in self._paused:
            self._waiting.remove(request)
        self._paused.discard(request)
        self._shares.leave(request.arrival)
        self._prefixes.forget(request)
