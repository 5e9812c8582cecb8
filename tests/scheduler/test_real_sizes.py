"""The prefix cache with real models' pages, a pool of 28 GiB and a GPU's default settings."""

from itertools import count

import pytest

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.scheduler import BatchLimits, Scheduler
from rimuru.utils.units import GIB
from tests.support.restless import Restless

PLAIN, HYBRID = "qwen3-30b-a3b", "qwen3.5-35b-a3b"
POOL = 28 * GIB
both_models = pytest.mark.parametrize("model", [PLAIN, HYBRID])


class Server:
    """A scheduler without a device. Every sampled token is 0."""

    def __init__(self, model, tier=True, restless=False):
        config = EngineConfig()
        needs = budget.assess(StandIn(f"standin:{model}").spec(), config, on_gpu=True)
        geometry, adjuster = needs.geometry, make_adjuster(config, needs.experts)
        host_pages = budget.default_host_tier_bytes(needs, POOL, 120 * GIB) // geometry.huge_bytes
        self.scheduler = Scheduler(
            Allocator(geometry, budget.huge_pages(needs, POOL)),
            needs.experts,
            Restless(adjuster, seed=0) if restless else adjuster,
            BatchLimits(needs.max_model_len, budget.pass_tokens(needs, config, POOL), None),
            state=needs.state,
            prefix_caching=config.enable_prefix_caching,
            host=Allocator(geometry, host_pages) if tier else None,
        )
        self.plans, self._cached = [StepPlan()], {}
        self._ids, self._tokens = map(str, count()), count(1)

    def new(self, length):
        return [next(self._tokens)] * length

    def add(self, prompt, max_tokens, **params):
        self.scheduler.add(
            name := next(self._ids), prompt, SamplingParams(max_tokens=max_tokens, **params), 0, frozenset()
        )
        return name

    def step(self):
        running = self.plans[-1]
        self.plans.append(self.scheduler.schedule())
        for sampled in self.scheduler.commit(running, [0] * sum(span.samples for span in running.spans)):
            self._cached[sampled.request_id] = sampled.cached_tokens

    def serve(self, *prompts, max_tokens=1):
        """Runs until the scheduler rests. Returns each prompt's cached tokens."""
        self.plans = [StepPlan()]
        names = [self.add(prompt, max_tokens) for prompt in prompts]
        while self.scheduler.busy or self.plans[-1] != StepPlan():
            self.step()
        self.scheduler.check()
        return [self._cached[name] for name in names]


@both_models
@pytest.mark.parametrize("tier", [False, True])
def test_a_long_prefix_waits_in_the_tier_or_else_in_the_pool(model, tier):
    server = Server(model, tier)
    server.serve(prefix := server.new(30_000))
    for _ in range(3):
        assert server.scheduler.pool_bytes()["prefix"] <= (0.02 if tier else 0.15) * POOL
        assert server.serve(prefix + server.new(100)) == [30_000 if model == PLAIN else 29_984]
        assert server.plans[1].spans and bool(server.plans[1].restores) == tier


@pytest.mark.parametrize(
    ("model", "length", "cached"), [(PLAIN, 500, 496), (HYBRID, 500, 0), (HYBRID, 512, 512)]
)
def test_a_short_prompt_is_cached_unless_it_needs_a_snapshot(model, length, cached):
    server = Server(model)
    server.serve(prompt := server.new(length))
    assert bool(server.scheduler.pool_bytes()["prefix"]) == bool(cached)
    assert server.serve(prompt + server.new(9)) == [cached]


@both_models
@pytest.mark.parametrize("length", [2000, 30_000])
@pytest.mark.parametrize("question", [0, 100])
def test_prompts_that_arrive_together_compute_their_prefix_once(model, length, question):
    server = Server(model)
    prefix = server.new(length)
    first, *others = server.serve(*(prefix + server.new(question) for _ in range(8)))
    assert first == 0 and min(others) >= length - 16


@both_models
def test_a_prompt_that_waits_for_its_prefix_holds_up_no_other(model):
    server = Server(model)
    prefixes = [server.new(2000) for _ in range(4)]
    server.serve(*(prefix + server.new(50) for prefix in prefixes for _ in range(2)))
    assert [[span.start for span in plan.spans] for plan in server.plans if plan.spans] == [
        [0] * 4,
        [2000] * 4,
    ]


def test_a_prompt_that_wants_its_own_logprobs_does_not_wait_for_a_prefix():
    server = Server(PLAIN)
    prefix = server.new(2000)
    server.add(prefix, 1)
    server.add(prefix, 1, prompt_logprobs=1)
    server.step()
    assert [span.start for span in server.plans[-1].spans] == [0, 0]


def test_conversations_in_step_keep_their_snapshots():
    """Known fault 26, for more snapshots in one step than the cache's share of the pool holds."""
    server = Server(HYBRID)
    histories, shared = [server.new(2000) for _ in range(16)], 0
    for _ in range(5):
        histories = [history + server.new(200) for history in histories]
        opening = server.new(3)  # of the reasoning, which the next turn drops
        assert min(server.serve(*(history + opening for history in histories), max_tokens=20)) >= shared - 32
        shared = len(histories[0])


@both_models
@pytest.mark.parametrize("tier", [False, True])
def test_resizing_the_expert_cache_leaves_the_prefix_cache_alone(model, tier):
    server = Server(model, tier, restless=True)
    server.serve(prefix := server.new(4096))
    held = server.scheduler.pool_bytes()["prefix"]
    server.serve(server.new(1), max_tokens=12)
    assert sum(len(plan.revoked) for plan in server.plans) > len(server.scheduler.initial_slots)
    assert server.scheduler.pool_bytes()["prefix"] == held
    assert server.serve(prefix + server.new(9))[0] >= 4096 - 16
    assert not any(plan.restores for plan in server.plans)


@both_models
@pytest.mark.parametrize("longest", [400, 3000])
def test_experts_win_back_all_but_three_percent_after_a_burst(model, longest):
    server = Server(model)
    scheduler = server.scheduler
    for index in range(200):
        server.add(server.new(longest - index * 37 % (longest // 2)), 20 + index % 40 if index % 20 else 999)
    least = POOL
    while scheduler.num_running + scheduler.num_waiting > 10:
        server.step()
        least = min(least, scheduler.pool_bytes()["experts"])
    for _ in range(70):  # saving what the tier has room for takes 64
        server.step()
    held = scheduler.pool_bytes()
    unneeded = sum(held.values()) - held["kv"] - held["ssm"] - held["conv"]
    assert scheduler.num_running == 10 and least < 0.8 * unneeded
    assert held["experts"] >= 0.97 * unneeded


@both_models
def test_ever_more_streams_find_the_cache_within_its_share(model):
    server = Server(model)
    for streams, reply in ((4, 256), (16, 256), (64, 48), (256, 48)):
        for _ in range(streams):
            server.add(server.new(256), reply)
        while server.scheduler.busy:
            server.step()
            if len(server.plans[-1].spans) == streams:
                assert server.scheduler.pool_bytes()["prefix"] <= 0.02 * POOL
