"""Which waiting requests join a step, and whom they may overtake or displace."""

from collections.abc import Container
from itertools import islice

from rimuru.scheduler.batch import ScheduledBatch
from rimuru.scheduler.plan import StepPlan, Upcoming
from rimuru.scheduler.prefix import snapshots
from rimuru.scheduler.request import Request
from rimuru.scheduler.running import RunningQueue
from rimuru.scheduler.waiting import OVERTAKING_SHARE

_MAX_DEFERRED = _MAX_FORESEEN = 256  # in one step, so that no step scans a long queue
_MAX_PROMPTS = 4  # of one key that are read side by side
_TURN_SHARE = 8  # a turn has at most one part in this many of a step's tokens to compute


class Batcher:
    def __init__(self, running: RunningQueue, prefix_caching: bool) -> None:
        self._running, self._waiting, self._shares = running, running.waiting, running.shares
        self._manager, self._prefixes, self._governor = running.manager, running.prefixes, running.governor
        self._prefix_caching = prefix_caching
        self._was_short = False  # whether the last step was cut short for a turn

    def choose(
        self, max_tokens: int, plan: StepPlan, lagging: Container[str], preemptions: int
    ) -> ScheduledBatch:
        """Decoding requests first, then claims, then short prompts within their share, then prompts by turn.

        A request is admitted only into a step with a token to spare, so no more run than a step has tokens.
        Only claims are admitted once the count of `preemptions` has grown.
        """
        batch = ScheduledBatch(max_tokens)
        singles, prefilling = batch.singles, batch.prefilling
        for request in self._running.requests:
            if request.num_tokens - request.num_computed_tokens == 1:
                singles.append(request)
            else:
                prefilling.append(request)
        batch.tokens_left -= len(singles)
        if self._governor is not None and self._running.is_shared and singles:
            coming = min(batch.tokens_left, self._waiting.tokens) // self._running.page_tokens
            slots = min(self._running.slot_count, self._manager.slots_beside(coming, 0))
            batch.limit(max(self._governor.most_shared_tokens(batch.tokens_left, slots), len(prefilling)))
        if admit := not plan.moves:
            self._was_short = self._shorten(batch, self._serve_claims(batch, plan), max_tokens)
            admit = self._running.preemptions == preemptions and not self._was_short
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
        self._divide(batch)
        return batch

    def foresee(self, max_tokens: int) -> list[Upcoming]:
        """Roughly what `choose` will: running prompts in equal parts, and then those that wait, in turn."""
        reading = [each for each in self._running.requests if each.num_computed_tokens < len(each.tokens)]
        reading.sort(key=lambda each: each.num_uncomputed)
        starts = [(each, each.num_computed_tokens, len(reading) - n) for n, each in enumerate(reading)]
        if self._waiting:
            head = self._waiting.head
            queue = [head, *(each for each in islice(self._waiting, _MAX_FORESEEN) if each is not head)]
            starts += ((each, each.num_tokens - each.remainder, 1) for each in queue)
        left, guess = max_tokens, []
        for request, start, parts in starts:
            if (stop := min(len(request.tokens), start + left // parts)) > start:
                guess.append(Upcoming(request.tokens, start, stop))
                left -= stop - start
        return guess

    def _serve_claims(self, batch: ScheduledBatch, plan: StepPlan) -> list[Request]:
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

    def _shorten(self, batch: ScheduledBatch, claims: list[Request], max_tokens: int) -> bool:
        """Gives no prompt more tokens than a turn needs, where a full step would be long. Returns whether.

        It never does so twice running, so the other prompts keep at least every second step.
        """
        most = max_tokens // _TURN_SHARE
        left = (each.num_uncomputed for each in claims if self._shares.is_turn(each.arrival))
        turn = max((tokens for tokens in left if tokens <= most), default=0)
        if self._was_short or not turn or self._governor is None:
            return False
        wanted = self._waiting.tokens + sum(each.num_uncomputed for each in batch.prefilling)
        wanted = min(wanted, batch.tokens_left)
        if not self._governor.is_long(len(batch.singles), wanted, self._running.slot_count):
            return False
        batch.limit(min(batch.tokens_left, turn * len(batch.prefilling)))
        return True

    def _divide(self, batch: ScheduledBatch) -> None:
        """Leaves some of a lone prompt's tokens to later steps, where streams would wait long for this one.

        Several prompts are read at full speed, since each waits for those before it.
        """
        if self._governor is None or not batch.singles or len(batch.chunks) != 1 or self._waiting:
            return
        ((request, tokens),) = batch.chunks
        before, slots = request.num_computed_tokens, self._running.slot_count
        parts = self._governor.pass_parts(len(batch.singles), tokens, before, slots)
        if (part := request.step_size(-(-tokens // parts), tokens)) > 1:
            batch.chunks[0] = request, part

    def _claim(
        self, request: Request, batch: ScheduledBatch, plan: StepPlan, admitted: list[Request]
    ) -> bool:
        """Taking another's row leaves the step as large as it was, so the governor is not asked again."""
        shares, arrival, pages = self._shares, request.arrival, self._running.kv_pages(request)
        has_row = batch.tokens_left > len(batch.prefilling) and self._running.has_row(request)
        if not (has_row or self._displace(shares.victim_for_row(arrival), batch, admitted)):
            return False
        # A hybrid's next turn needs the snapshot that this one leaves, which a full pool would go without.
        if self._prefix_caching and request.num_tokens >= snapshots.MIN_TOKENS:
            batch.snapshot_pages += shares.is_turn(arrival) * self._running.state.pages(request.num_tokens)
        while True:
            victim = shares.victim_for_pages(arrival, pages, lambda each: len(self._running.find(each).pages))
            if (
                self._running.may_list(pages + len(self._running.requests))
                and (victim is None or self._leaves_snapshots(batch, request))
                and self._running.start(request, self._prefixes.match(request), plan, spare=0)
            ):
                return True
            if self._manager.is_scattered or not self._displace(victim, batch, admitted):
                return False

    def _leaves_snapshots(self, batch: ScheduledBatch, request: Request) -> bool:
        """Whether those of this step's turns would fit beside one more request."""
        kv = self._running.kv_pages(request) + len(self._running.requests) + 1
        state_pages = batch.snapshot_pages + self._running.state.pages(request.num_tokens)
        return not batch.snapshot_pages or self._manager.fits(kv, state_pages)

    def _displace(self, arrival: int | None, batch: ScheduledBatch, admitted: list[Request]) -> bool:
        if arrival is None or (victim := self._running.find(arrival)) in admitted:
            return False
        if victim in batch.prefilling:
            batch.prefilling.remove(victim)
        else:
            batch.singles.remove(victim)
            batch.tokens_left += 1
        self._running.preempt(victim)
        return True

    def _admit_or_backfill(
        self, request: Request, batch: ScheduledBatch, plan: StepPlan, max_remainder: int
    ) -> bool:
        if self._admit(request, batch, plan, max_remainder):
            return True
        small = self._waiting.backfill(self._running.requests)
        return small is not None and small is not request and self._admit(small, batch, plan, max_remainder)

    def _admit(self, request: Request, batch: ScheduledBatch, plan: StepPlan, max_remainder: int) -> bool:
        """Takes a request out of the queue, to run or to be deferred. Returns False if it stays there."""
        running, pages = len(self._running.requests), self._running.kv_pages(request)
        if not (self._running.may_list(pages + running) and self._running.has_row(request)):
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
        if not self._running.start(request, hit, plan, spare if running else 0):
            return False
        batch.run(request)
        return True
