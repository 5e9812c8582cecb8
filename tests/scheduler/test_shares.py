"""Keys, users and batches share steps, the pool and the prefix cache."""

import gc
from itertools import count, islice

import pytest

from benchmarks.scheduling import Load, Server
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.plan.fit import fit
from rimuru.plan.machines import Machine
from rimuru.plan.simulation import Simulation
from rimuru.plan.speed import Speeds
from rimuru.sampling import Origin, SamplingParams
from rimuru.scheduler.prefix import holders
from rimuru.scheduler.shares import MAX_PASSES
from rimuru.utils.units import GIB
from tests.scheduler.rig import Rig

ANN, BOB = Origin("ann"), Origin("bob")
RIVALS = {
    "key": (ANN, BOB),
    "user": (Origin("k", "a"), Origin("k", "b")),
    "batch": (Origin(batch=1), Origin()),
}
each_level = pytest.mark.parametrize(("flood", "other"), RIVALS.values(), ids=RIVALS)


def flood_and_turns(model, load, turn_every):
    """Ann keeps `load.requests` open. Returns her tokens a step, and each turn's (steps, uncached tokens)."""
    server, names = Server(model, load), count(1)
    scheduler, history, turns, tokens = server.scheduler, [0] * 2000, [], 0

    def add(name, prompt, reply, origin):
        params = SamplingParams(max_tokens=reply, origin=origin, cache_salt=origin.key)
        scheduler.add(name, prompt, params, 0, frozenset())

    add("history", history, 1, BOB)
    while scheduler.busy:
        server.step()
    for step in range(STEPS := 160):
        while scheduler.num_running + scheduler.num_waiting < load.requests:
            name = next(names)
            add(str(name), [name] * load.prompt, 1 + name * 37 % load.reply, ANN)
        if turn_every and step % turn_every == 1:
            history = [*history, *[step] * 100]
            add(f"turn {step}", history, 20, BOB)
        for span in server.step():
            if not span.request_id.startswith("turn"):
                tokens += span.samples
            elif len(span.tokens) > 1 and span.samples:
                # The token is committed one step after its own.
                turns.append((step - int(span.request_id[5:]) + 2, len(history) - span.start))
    scheduler.check()
    return tokens / STEPS, turns


@pytest.mark.parametrize(
    ("model", "most_running"), [("qwen3-30b-a3b", None), ("qwen3-30b-a3b", 64), ("qwen3.5-35b-a3b", None)]
)
def test_a_cached_turn_passes_a_thousand_requests_of_another_key(model, most_running):
    """With real pages, a pool of 8 GiB and the governor. The flood fills the pool, or else every row."""
    load = Load(requests=1000, prompt=300, reply=128, pool_gib=8, most_running=most_running)
    alone, _ = flood_and_turns(model, load, None)
    beside, turns = flood_and_turns(model, load, 20)
    print(f"The batch keeps {beside / alone:.1%}; turns: {turns}")
    assert len(turns) == 8 and all(steps <= 4 and uncached < 400 for steps, uncached in turns)
    assert beside > 0.9 * alone


@pytest.mark.parametrize(("prompt", "reply"), [(256, 64), (1000, 128)], ids=["every row", "every page"])
def test_by_the_cost_model_no_turn_waits_two_seconds_on_an_h100_under_32_gib(prompt, reply):
    """Each comes at the worst moment, just as a step begins. A full step takes 0.7 to 1.3 s."""
    machine, names = Machine(), count(1)
    fitted = fit(StandIn("standin:qwen3-30b-a3b").spec(), EngineConfig(device_memory=32 * GIB), machine.card)
    simulation = Simulation(fitted, Speeds(fitted, machine.rates(14)))
    scheduler, history, waits = simulation.scheduler, [0] * 4000, []

    def add(name, tokens, most, origin):
        scheduler.add(name, tokens, SamplingParams(max_tokens=most, origin=origin), 0, frozenset())

    def step():
        simulation._take_time(plan := scheduler.schedule())
        return [each.request_id for each in scheduler.commit(plan, [0] * sum(s.samples for s in plan.spans))]

    add("history", history, 1, BOB)
    step()
    for _ in range(16):
        for _ in range(2):
            for name in islice(names, 1000 - scheduler.num_running - scheduler.num_waiting):
                add(str(name), [name] * prompt, 1 + name * 37 % (2 * reply), ANN)
            sent = simulation._now
            step()
        add("turn", history := history + [1] * 100, 1, BOB)
        assert "turn" in step()
        waits.append(simulation._now - sent)
    print("Seconds:", [round(wait, 2) for wait in waits])
    assert max(waits) < 2


def first_token_steps(rig, reply):
    start = len(rig.plans)
    while not reply.received:
        rig.step()
    return len(rig.plans) - start


@each_level
@pytest.mark.parametrize("limit", [{"max_num_seqs": 3}, {}], ids=["rows", "pages"])
def test_a_turn_takes_the_place_of_a_flood_that_then_goes_on(flood, other, limit):
    rig = Rig(20, **limit)
    replies = [rig.add(str(index), 20, 40, origin=flood) for index in range(20)]
    for _ in range(5):
        rig.step()
    assert first_token_steps(rig, turn := rig.add("turn", 50, 3, origin=other)) == 2
    rig.drain()
    assert all(reply.complete for reply in [turn, *replies])


@each_level
def test_two_floods_run_equally_many_without_thrashing(flood, other):
    rig = Rig(24, max_num_seqs=8)
    for name, origin in (("a", flood), ("b", other)):
        for index in range(40):
            rig.add(f"{name}{index}", 4, 8 + index % 5, origin=origin)
        rig.step()
    for _ in range(15):
        rig.step()
    for _ in range(30):
        assert sum(span.request_id[0] == "b" for span in rig.step().spans) == 4
    assert rig.scheduler.preemptions <= 3


def test_two_long_prompts_share_each_step():
    rig = Rig(120)
    rig.add("long", 1200, 1, origin=ANN)
    rig.step()
    assert first_token_steps(rig, rig.add("shorter", 96, 1, origin=BOB)) == 4
    assert [len(span.tokens) for span in rig.plans[1].spans] == [32, 32]


@each_level
def test_a_request_that_needs_the_whole_pool_is_not_starved(flood, other):
    rig, large = Rig(20), None
    for index in range(70):
        rig.add(str(index), 5, 8, origin=flood._replace(user=str(index % 3)))
        if index == 20:
            large = rig.add("large", rig.longest - 2, 1, origin=other)
        rig.step()
    assert large.complete


def test_priority_orders_a_key_and_gains_nothing_against_another():
    rig = Rig(max_num_seqs=1)
    asked = {"c": (ANN, 5), "bob": (BOB, 9), "b": (ANN._replace(user="u"), 0), "a": (ANN, -1)}
    for name, (origin, priority) in asked.items():
        rig.add(name, 4, 1, origin=origin, priority=priority)
    rig.drain()
    order = [span.request_id for plan in rig.plans for span in plan.spans]
    assert [name for name in order if name != "bob"] == ["a", "b", "c"]
    rig = Rig(max_num_seqs=1)
    bob = rig.add("bob", 4, 1, origin=BOB, priority=9)
    rig.add("ann", 4, 1, origin=ANN, priority=-9)
    assert first_token_steps(rig, bob) == 2


@pytest.mark.parametrize("limit", [{"max_num_seqs": 3}, {}], ids=["rows", "pages"])
@pytest.mark.parametrize("priority", [-1, 1])
def test_a_turn_takes_the_place_of_a_flood_that_is_less_urgent_and_of_no_other(limit, priority):
    rig = Rig(20, **limit)
    replies = [rig.add(str(index), 20, 40, origin=ANN._replace(user="flood")) for index in range(20)]
    for _ in range(5):
        rig.step()
    steps = first_token_steps(rig, turn := rig.add("turn", 50, 3, origin=ANN, priority=priority))
    assert steps == 2 if priority < 0 else steps > 30
    rig.drain()
    assert all(reply.complete for reply in [turn, *replies])


def test_the_least_urgent_is_passed_only_so_often():
    rig = Rig(max_num_seqs=1)
    patient = rig.add("patient", 4, 1, priority=1)
    for index in range(50):
        rig.add(str(index), 4, 1)
    assert first_token_steps(rig, patient) == MAX_PASSES + 2


def test_the_least_urgent_is_preempted_first():
    rig = Rig(12)
    replies = []
    for index, priority in enumerate([0, 1, 0]):
        replies.append(rig.add(str(index), 20, 60, priority=priority))
        rig.step()
    while not rig.scheduler.preemptions:
        plan = rig.step()
    assert {span.request_id for span in plan.spans} == {"0", "2"}


def cached_after_flood(rig, flood, other):
    history = [1] * 24
    rig.add("history", history, 1, origin=other, salt=other.key or None)
    rig.drain()
    for index in range(40):
        rig.add(str(index), 30, 10, origin=flood, salt=flood.key or None)
    rig.drain()
    gc.collect()  # holders and salts are known by weak references
    turn = rig.add("turn", [*history, 2], 1, origin=other, salt=other.key or None)
    rig.drain()
    return turn.cached_tokens


@each_level
def test_a_flood_flushes_only_its_own_prefixes_from_the_host_tier(flood, other):
    assert cached_after_flood(Rig(20, caching=True, host_pages=10), flood, flood) == 0
    assert cached_after_flood(Rig(20, caching=True, host_pages=10), flood, other) == 24


def test_without_a_host_tier_a_key_leaves_room_for_the_prefixes_of_another():
    assert cached_after_flood(Rig(20, caching=True), ANN, BOB) == 24


def test_the_prefixes_of_one_who_has_gone_are_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr(holders, "STALE_STEPS", 10)
    assert cached_after_flood(Rig(20, caching=True, host_pages=10), ANN, BOB) == 0
