import random
from itertools import pairwise

import pytest

from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.memory.adjuster import Pressure, make_adjuster
from rimuru.memory.shares import ExpertCounts
from rimuru.scheduler.cache_manager import MAX_MOVES
from tests.scheduler.rig import EXPERTS, MANY_EXPERTS, Rig

SOME_PERMANENT = ExpertCounts(total=12, offloadable=7, floor=2)
ALL_PERMANENT = ExpertCounts(total=12, offloadable=0, floor=0)


@pytest.mark.parametrize(
    ("spare", "change"),  # KV pages, six to an expert page: two are a third
    [
        *[(-1, -1), (-4, -1), (-5, -2), (-6, -2), (-10, -2), (-11, -3), (-60, -11)],
        *[(0, -1), (3, -1), (4, 0), (18, 0), (23, 0)],
        *[(24, 1), (29, 1), (30, 2), (47, 4), (48, 5), (600, 5)],
    ],
)
def test_the_threshold_rule_counts_in_thirds_of_an_expert_page(spare, change):
    adjuster = make_adjuster(EngineConfig(memory_policy="threshold"), MANY_EXPERTS)
    assert adjuster.wanted_slots(Pressure(100, spare, 6, busy=True)) == 100 + change


@pytest.mark.parametrize(
    ("huge_pages", "config", "slots", "kv_pages"),
    [
        (11, {}, 6, 16),
        (20, {}, 7, 52),
        (11, {"memory_policy": "threshold"}, 3, 16),
        (8, {"memory_policy": "threshold"}, 2, 4),
        (11, {"memory_policy": "fixed", "resident_experts": 9}, 4, 8),
        (13, {"memory_policy": "resident", "experts": ALL_PERMANENT}, 0, 4),
    ],
)
def test_the_pool_starts_as_the_policy_leaves_it_when_idle(huge_pages, config, slots, kv_pages):
    scheduler = Rig(huge_pages, **{"experts": SOME_PERMANENT, **config}).scheduler
    assert (len(scheduler.initial_slots), scheduler.max_kv_pages) == (slots, kv_pages)
    plan = scheduler.schedule()
    assert plan.granted == plan.revoked == []


@pytest.mark.parametrize(("highest_first", "pages"), [(False, range(5)), (True, range(13, 18))])
def test_permanent_experts_lie_at_one_end(highest_first, pages):
    rig = Rig(6, experts=SOME_PERMANENT, experts_per_huge=3, highest_first=highest_first)
    assert rig.scheduler.permanent_pages == [(0, 9 * page) for page in pages]


@pytest.mark.parametrize("resident", [6, 13])
def test_an_impossible_fixed_split_is_refused(resident):
    with pytest.raises(StartupError, match=f"--resident-experts is {resident}: use 7 to 12"):
        make_adjuster(EngineConfig(memory_policy="fixed", resident_experts=resident), SOME_PERMANENT)


@pytest.mark.parametrize(
    ("huge_pages", "config", "message"),
    [
        (4, {}, r"9.00 KiB.* 4 experts of 2.25 KiB.* at least 11.25 KiB.*more memory$"),
        (9, {"memory_policy": "fixed", "resident_experts": 9}, "9 experts.*lower --resident-experts"),
        (3, {"memory_policy": "resident", "experts": ALL_PERMANENT}, "12 experts.*--memory-policy"),
    ],
)
def test_a_pool_without_room_for_a_request_is_refused(huge_pages, config, message):
    with pytest.raises(StartupError, match=message):
        Rig(huge_pages, **config)


def test_a_fixed_split_never_moves():
    rig = Rig(12, memory_policy="fixed", resident_experts=8)
    for index in range(10):
        rig.add(str(index), 10, 20 + index)
    rig.drain()
    assert rig.scheduler.preemptions
    assert not any(plan.revoked or plan.granted or plan.moves for plan in rig.plans)


@pytest.mark.parametrize("policy", ["auto", "threshold"])
def test_experts_give_way_in_a_burst_and_come_back(policy):
    rig = Rig(100, experts=MANY_EXPERTS, budget=512, memory_policy=policy)
    idle = rig.scheduler.pool_bytes()
    for index in range(60):
        rig.add(str(index), 24, 16)
    busy = []
    for _ in range(20):
        rig.step()
        busy.append(rig.scheduler.pool_bytes())
    peak = max(busy, key=lambda pool_bytes: pool_bytes["kv"])
    assert peak["experts"] == MANY_EXPERTS.floor * rig.allocator.geometry.expert_bytes[0]
    assert peak["kv"] > 0.65 * rig.allocator.total_bytes
    rig.drain()
    assert rig.scheduler.pool_bytes() == idle


@pytest.mark.parametrize("policy", ["auto", "threshold"])
def test_experts_win_back_what_the_stragglers_of_a_burst_do_not_need(policy):
    rig = Rig(300, experts=MANY_EXPERTS, page_tokens=2, kv_per_expert=6, budget=2048, memory_policy=policy)
    for index in range(100):
        rig.add(str(index), 2, 100 if index % 20 == 0 else 30)
    for _ in range(85):
        rig.step()
    assert rig.scheduler.num_running == 5
    assert min(len(plan.spans) for plan in rig.plans[:30]) == 100
    unneeded_pages = 300 - len(rig.allocator.held("kv")) / 6
    assert rig.scheduler.slot_count >= 0.97 * unneeded_pages
    assert any(plan.moves for plan in rig.plans)


def test_moves_are_spread_over_steps():
    rig = Rig(700, experts=MANY_EXPERTS, page_tokens=1, budget=2048)
    for index in range(200):
        rig.add(str(index), 1, 12 if index % 2 else 20)
    rig.drain()
    moves = sorted(len(plan.moves.get("kv", ())) for plan in rig.plans)
    assert moves[-1] <= MAX_MOVES < moves[-1] + moves[-2]


def test_auto_holds_little_free_and_does_not_resize_back_and_forth():
    rig = Rig(100, experts=MANY_EXPERTS, max_num_seqs=8)
    lengths = random.Random(0)
    for index in range(200):
        rig.add(str(index), 3, lengths.randint(8, 14))
    for _ in range(200):
        rig.plan()
        assert rig.allocator.available(0) <= 2
    resizes = [bool(plan.granted) for plan in rig.plans if plan.granted or plan.revoked]
    assert sum(before != after for before, after in pairwise(resizes)) < 10


@pytest.mark.parametrize("config", [{}, {"memory_policy": "fixed", "resident_experts": 10}])
def test_restless_resizes_the_pool_in_every_step(config):
    rig = Rig(14, restless_seed=1, **config)
    rig.add("a", 10, 30)
    rig.drain()
    busy = [plan for plan in rig.plans if plan.spans]
    assert len(busy) == 30 and all(plan.granted or plan.revoked for plan in busy)
    assert rig.scheduler.slot_count == config.get("resident_experts", EXPERTS.total)
