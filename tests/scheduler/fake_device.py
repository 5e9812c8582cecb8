"""A scheduler's plans, run on a device that only remembers what each page holds."""

from collections import deque
from dataclasses import dataclass, field

from rimuru.config import EngineConfig
from rimuru.memory.allocator import Allocator
from rimuru.memory.geometry import PAGE_UNIT, Geometry
from rimuru.records import HOLDERS
from rimuru.sampling import SamplingParams
from rimuru.scheduler.adjuster import ExpertCounts, make_adjuster
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.scheduler import BatchLimits, Scheduler
from tests.support.restless import Restless

VOCAB_SIZE = 23
EXPERTS = ExpertCounts(total=12, offloadable=12, floor=4)


def next_token(context, seed):
    """Depends on every token before, so a stale or misplaced page changes the reply."""
    return hash((seed, *context)) % VOCAB_SIZE


class FakeDevice:
    def __init__(self, allocator, scheduler):
        self._page_tokens = allocator.geometry.kv_tokens
        self._kv_units = allocator.geometry.kv_bytes // PAGE_UNIT
        self._expert_units = allocator.geometry.expert_bytes // PAGE_UNIT
        self._end = allocator.total_bytes // PAGE_UNIT
        self._permanent = set(scheduler.permanent_pages)
        self.slots = set(scheduler.initial_slots)
        self._kv = {}  # page -> [(seed, position, token)]
        self._sampled = []

    def run(self, plan):
        """The sampled tokens. Fails if a span finds anything but its own past in its pages."""
        for slot in plan.revoked:
            self.slots.remove(slot)
        assert len({page for move in plan.moves for page in move}) == 2 * len(plan.moves)
        for source, destination in plan.moves:
            self._check_kv_page(source)
            self._check_kv_page(destination)
            self._kv[destination] = self._kv.pop(source, [])
        for slot in plan.granted:
            assert slot % self._expert_units == 0 and 0 <= slot < self._end
            assert slot not in self.slots and slot not in self._permanent
            self.slots.add(slot)
            for page in range(slot, slot + self._expert_units, self._kv_units):
                self._kv.pop(page, None)
        if not plan.spans:
            return []
        pages = [page for span in plan.spans for page in span.pages]
        assert len(set(pages)) == len(pages)
        for page in pages:
            self._check_kv_page(page)
        contexts = [(span, self._run_span(span)) for span in plan.spans]
        self._sampled = [next_token(context, span.seed) for span, context in contexts if span.samples]
        return self._sampled

    def _check_kv_page(self, page):
        parent = page - page % self._expert_units
        assert 0 <= page < self._end and parent not in self.slots and parent not in self._permanent

    def _run_span(self, span):
        for position, token in enumerate(span.tokens, span.start):
            index, row = divmod(position, self._page_tokens)
            rows = self._kv.setdefault(span.pages[index], [])
            rows[row:] = [(span.seed, position, self._sampled[~token] if token < 0 else token)]
        length = span.start + len(span.tokens)
        rows = [row for page in span.pages for row in self._kv.get(page, [])][:length]
        assert [row[:2] for row in rows] == [(span.seed, position) for position in range(length)]
        return [token for _, _, token in rows]


@dataclass
class Reply:
    """`expected` is what the request gives alone: (token, finish reason) pairs."""

    expected: list
    received: list = field(default_factory=list)
    first_step: int | None = None

    @property
    def complete(self):
        return self.received == self.expected


class Rig:
    """A scheduler and a device, driven as the engine drives them and checked after every step."""

    def __init__(
        self,
        huge_pages=16,
        *,
        experts=EXPERTS,
        page_tokens=4,
        kv_per_expert=4,
        experts_per_huge=1,
        max_model_len=4096,
        budget=64,
        max_num_seqs=None,
        highest_first=False,
        restless_seed=None,
        **config,
    ):
        expert_bytes = (2 * kv_per_expert + 1) * PAGE_UNIT  # with a tail that no KV page covers
        geometry = Geometry(experts_per_huge * expert_bytes, expert_bytes, 0, 2 * PAGE_UNIT, page_tokens, 0)
        self.allocator = Allocator(geometry, huge_pages, highest_first)
        self.limits = BatchLimits(max_model_len, budget, max_num_seqs)
        adjuster = make_adjuster(EngineConfig(**config), experts)
        if restless_seed is not None:
            adjuster = Restless(adjuster, restless_seed)
        self.scheduler = Scheduler(self.allocator, experts, adjuster, self.limits)
        self.longest = min(max_model_len, self.scheduler.pool_tokens)
        self.plans = []
        self._device = FakeDevice(self.allocator, self.scheduler)
        self._uncommitted = deque()
        self._replies = {}
        self._ends = {}  # by seed: the length that a request may not run up to

    def add(self, request_id, length, max_tokens, end_tokens=()):
        seed = len(self._ends)
        context = [(seed + 7 * position) % VOCAB_SIZE for position in range(length)]
        self.scheduler.add(
            request_id, context, SamplingParams(max_tokens=max_tokens), seed, frozenset(end_tokens)
        )
        self._ends[seed] = end = min(self.longest, length + (max_tokens or self.longest))
        expected, reason = [], None
        while reason is None:
            context.append(token := next_token(context, seed))
            reason = "stop" if token in end_tokens else "length" if len(context) == end else None
            expected.append((token, reason))
        reply = self._replies[request_id] = Reply(expected)
        return reply

    def is_unfinished(self, request_id):
        return request_id in self._replies

    def abort(self, request_id):
        self.scheduler.abort(request_id)
        self._replies.pop(request_id, None)

    def step(self):
        """Plans and runs a step, then commits the one before."""
        plan = self.plan()
        self.commit(leave=1 if plan.spans else 0)
        return plan

    def plan(self):
        scheduler = self.scheduler
        self.commit(leave=1)
        plan = scheduler.schedule()
        self.plans.append(plan)
        tokens = self._device.run(plan)
        if plan.spans:
            self._uncommitted.append((plan, tokens))
        scheduler.check()
        sizes = [len(span.tokens) for span in plan.spans]
        assert all(sizes) and sum(sizes) <= self.limits.max_num_batched_tokens
        assert sizes == sorted(sizes, key=lambda size: size > 1)
        assert len(sizes) == scheduler.num_running <= (self.limits.max_num_seqs or len(sizes))
        assert all(span.start + len(span.tokens) + span.unread < self._ends[span.seed] for span in plan.spans)
        assert not (plan.revoked and (plan.granted or plan.moves))
        assert len(self._device.slots) == scheduler.slot_count
        assert scheduler.busy == bool(self._replies)
        pool_bytes = scheduler.pool_bytes()
        assert tuple(pool_bytes) == HOLDERS and min(pool_bytes.values()) >= 0
        assert sum(pool_bytes.values()) == self.allocator.total_bytes
        return plan

    def commit(self, leave=0):
        while len(self._uncommitted) > leave:
            plan, tokens = self._uncommitted.popleft()
            sampling = [span.request_id for span in plan.spans if span.samples]
            for index, request_id, token, reason in self.scheduler.commit(plan, tokens):
                assert (sampling[index], tokens[index]) == (request_id, token)
                reply = self._replies[request_id]
                assert (token, reason) == reply.expected[len(reply.received)]
                reply.received.append((token, reason))
                reply.first_step = reply.first_step or len(self.plans)
                if reason:
                    del self._replies[request_id]

    def drain(self, max_steps=2000):
        """Steps until every request has ended and a plan is empty."""
        for _ in range(max_steps):
            was_busy = self.scheduler.busy
            if self.step() == StepPlan() and not was_busy:
                return
        raise AssertionError(f"Not idle after {max_steps} steps")
