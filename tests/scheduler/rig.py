"""A scheduler on a fake device."""

from collections import deque
from dataclasses import dataclass, field
from random import Random

from rimuru.config import EngineConfig
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.memory.geometry import PAGE_UNIT, Geometry, StateSize
from rimuru.memory.shares import ExpertCounts
from rimuru.records import HOLDERS
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.scheduler import BatchLimits, Scheduler
from rimuru.speculative import MAX_DRAFTS
from tests.scheduler.fake_device import LAST_TOKENS, VOCAB_SIZE, FakeDevice, next_token
from tests.support.restless import Restless

EXPERTS = ExpertCounts(total=12, offloadable=12, floor=4)
MANY_EXPERTS = ExpertCounts(total=1000, offloadable=1000, floor=20)


@dataclass
class Reply:
    """`expected` is what the request gives alone: (token, finish reason) pairs."""

    expected: list
    received: list = field(default_factory=list)
    first_step: int | None = None
    cached_tokens: int | None = None

    @property
    def tokens(self):
        return [token for token, _ in self.received]

    @property
    def complete(self):
        return self.received == self.expected


class RandomDrafts:
    """A speculator whose drafts are mostly right, and whose head's passes need pages too."""

    end_tokens, needs_tokens = LAST_TOKENS, True

    def __init__(self, seed, contexts, rows):
        self._random, self._contexts, self._rows = Random(seed), contexts, rows

    def propose(self, requests, *_):
        random, drafts = self._random, {}
        self.needs_tokens = random.random() < 0.3
        for request in requests:
            most = min(MAX_DRAFTS, request.limit - request.num_tokens - 1, self._rows // len(requests) - 1)
            right = self._contexts[request.seed][request.num_tokens :][: random.randint(0, max(most, 0))]
            drafts[request] = [token + (random.random() < 0.2) for token in right]
        return drafts, random.choice([0, 0, 1, MAX_DRAFTS])

    def has_room(self, requests):
        return True

    def skip(self, *_):
        pass

    learn = skip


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
        governor=None,
        drafts_seed=None,
        layers=0,
        state_page_tokens=0,
        ssm_per_huge=2,
        caching=False,
        host_pages=0,
        **config,
    ):
        expert_bytes = (2 * kv_per_expert + 1) * PAGE_UNIT  # with a tail that no KV page covers
        huge_bytes = experts_per_huge * expert_bytes
        ssm_bytes = huge_bytes // PAGE_UNIT // ssm_per_huge * PAGE_UNIT if layers else 0
        conv_bytes = PAGE_UNIT if layers else 0
        sizes = (expert_bytes, huge_bytes - PAGE_UNIT, 2 * PAGE_UNIT)[: len(experts.classes)]
        geometry = Geometry(huge_bytes, sizes, ssm_bytes, 2 * PAGE_UNIT, page_tokens, conv_bytes)
        host = Allocator(geometry, host_pages) if host_pages else None
        self.allocator = Allocator(geometry, huge_pages, highest_first)
        self.limits = BatchLimits(max_model_len, budget, max_num_seqs)
        adjuster = make_adjuster(EngineConfig(**config), experts)
        if restless_seed is not None:
            adjuster = Restless(adjuster, restless_seed)
        state = StateSize(layers, state_page_tokens)
        self._contexts = []  # by seed: the prompt and the whole reply
        self.scheduler = Scheduler(
            self.allocator,
            experts,
            adjuster,
            self.limits,
            state=state,
            prefix_caching=caching,
            host=host,
            governor=governor,
            speculator=None if drafts_seed is None else RandomDrafts(drafts_seed, self._contexts, budget),
        )
        self.longest = min(max_model_len, self.scheduler.pool_tokens)
        self.plans = []
        self.paused = set()
        self._has_images = False  # a request may then sit out a step, until a whole one fits
        self._device = FakeDevice(self.allocator, host, self.scheduler, state)
        self._uncommitted = deque()
        self._replies = {}
        self._ends = []  # by seed: the length that a request may not run up to

    def add(self, request_id, prompt, max_tokens, end_tokens=(), salt=None, images=(), **fields):
        """`prompt` is tokens, or a count of tokens that no other prompt begins with."""
        seed = len(self._ends)
        context = [VOCAB_SIZE + seed, *range(prompt)][:prompt] if isinstance(prompt, int) else list(prompt)
        self.scheduler.add(
            request_id,
            context,
            SamplingParams(max_tokens=max_tokens, cache_salt=salt, **fields),
            seed,
            frozenset(end_tokens),
            images,
        )
        self._has_images |= bool(images)
        self._ends.append(end := min(self.longest, len(context) + (max_tokens or self.longest)))
        expected, reason = [], None
        while reason is None:
            context.append(token := next_token(context, seed))
            reason = "stop" if token in end_tokens else "length" if len(context) == end else None
            expected.append((token, reason))
        for _ in range(2 * (1 + MAX_DRAFTS) if self.scheduler.speculator else 0):  # steps run on past a stop
            context.append(next_token(context, seed))
        self._contexts.append(tuple(context))
        reply = self._replies[request_id] = Reply(expected)
        return reply

    def serve(self, prompt, max_tokens=1, end_tokens=()):
        """Runs one request alone, until the scheduler rests."""
        reply = self.add("alone", prompt, max_tokens, end_tokens)
        self.drain()
        assert reply.complete
        return reply

    @property
    def tokens_run(self):
        return sum(len(span.tokens) for plan in self.plans for span in plan.spans)

    def is_unfinished(self, request_id):
        return request_id in self._replies

    def abort(self, request_id):
        self.scheduler.abort(request_id)
        self._replies.pop(request_id, None)
        self.paused.discard(request_id)

    def pause(self, request_id, paused):
        self.scheduler.pause(request_id, paused)
        self.paused.discard(request_id)
        if paused and self.is_unfinished(request_id):
            self.paused.add(request_id)

    def step(self):
        """Plans and runs a step, then commits the one before."""
        plan = self.plan()
        self.commit(leave=1 if plan.spans else 0)
        return plan

    def plan(self):
        scheduler = self.scheduler
        self.commit(leave=1)
        if any(plan.verifies for plan, *_ in self._uncommitted) and not scheduler.may_run_ahead():
            self.commit()
        plan = scheduler.schedule()
        self.plans.append(plan)
        tokens = self._device.run(plan, self._contexts)
        if plan.spans:
            self._uncommitted.append((plan, tokens, self._device.accepted))
        scheduler.check()
        sizes = [len(span.tokens) for span in plan.spans]
        assert all(sizes) and sum(sizes) <= self.limits.max_num_batched_tokens
        assert plan.spans == sorted(
            plan.spans, key=lambda span: len(span.tokens) > 1 + span.drafts or span.shows_image
        )
        assert len(sizes) <= scheduler.num_running <= scheduler.max_running
        assert len(sizes) == scheduler.num_running or (self._has_images and sizes)
        assert len(sizes) <= (self.limits.max_num_seqs or len(sizes))
        assert sum(len(span.pages) for span in plan.spans) <= scheduler.max_step_pages
        assert all(span.start + len(span.tokens) + span.unread < self._ends[span.seed] for span in plan.spans)
        assert not (plan.revoked and plan.granted)
        assert len(self._device.slots) == scheduler.slot_count
        assert scheduler.busy == bool(self._replies.keys() - self.paused)
        pool_bytes = scheduler.pool_bytes()
        assert tuple(pool_bytes) == HOLDERS and min(pool_bytes.values()) >= 0
        assert sum(pool_bytes.values()) == self.allocator.total_bytes
        return plan

    def commit(self, leave=0):
        while len(self._uncommitted) > leave:
            plan, tokens, accepted = self._uncommitted.popleft()
            sampling = [
                span.request_id for span in plan.spans if span.samples for _ in range(1 + span.drafts)
            ]
            for index, request_id, token, reason, cached in self.scheduler.commit(plan, tokens, (), accepted):
                assert (sampling[index], tokens[index]) == (request_id, token)
                reply = self._replies[request_id]
                assert (token, reason) == reply.expected[len(reply.received)]
                reply.received.append((token, reason))
                assert reply.cached_tokens in (None, cached)
                reply.cached_tokens = cached
                reply.first_step = reply.first_step or len(self.plans)
                if reason:
                    del self._replies[request_id]
                    self.paused.discard(request_id)

    def drain(self, max_steps=2000):
        """Steps until every request has ended and a plan is empty."""
        for _ in range(max_steps):
            was_busy = self.scheduler.busy
            if self.step() == StepPlan() and not was_busy:
                return
        raise AssertionError(f"Not idle after {max_steps} steps")
