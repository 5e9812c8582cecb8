import random

import pytest

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Sampled, StepPlan
from tests.scheduler.rig import Rig


def tokens_by_request(plan):
    return {span.request_id: len(span.tokens) for span in plan.spans}


def add(scheduler, request_id, prompt, max_tokens=9, end_tokens=()):
    scheduler.add(request_id, prompt, SamplingParams(max_tokens=max_tokens), 0, frozenset(end_tokens))


def test_a_token_still_being_sampled_is_named_by_its_index():
    scheduler = Rig(budget=6).scheduler
    add(scheduler, "a", [1, 2])
    add(scheduler, "b", [3])
    add(scheduler, "c", [4, 5, 6, 7, 8])
    first, second = scheduler.schedule(), scheduler.schedule()
    assert [(span.tokens, span.unread) for span in first.spans] == [([3], 0), ([1, 2], 0), ([4, 5, 6], 2)]
    assert [(span.start, span.tokens) for span in second.spans] == [(2, [~1]), (1, [~0]), (3, [7, 8])]
    assert scheduler.commit(first, [10, 11]) == [Sampled(0, "b", 10, None), Sampled(1, "a", 11, None)]
    scheduler.commit(second, [12, 13, 14])
    assert [span.tokens for span in scheduler.schedule().spans] == [[12], [13], [14]]


@pytest.mark.parametrize("lengths", [[100], [40, 40, 40], [33, 20, 50]])
def test_the_next_steps_prompts_are_foreseen(lengths):
    scheduler = Rig(64, budget=16).scheduler
    for index, length in enumerate(lengths):
        add(scheduler, str(index), [*range(100 * index, 100 * index + length)], max_tokens=1)
    while scheduler.busy:
        foreseen = [token for tokens, start, stop in scheduler.upcoming() for token in tokens[start:stop]]
        plan = scheduler.schedule()
        assert sorted(foreseen) == sorted(token for span in plan.spans for token in span.tokens)
        scheduler.commit(plan, [0] * sum(span.samples for span in plan.spans))


def test_the_token_after_an_end_token_is_dropped_even_if_the_id_is_reused():
    scheduler = Rig().scheduler
    add(scheduler, "a", [1], end_tokens=[5])
    first, second = scheduler.schedule(), scheduler.schedule()
    assert scheduler.commit(first, [5]) == [Sampled(0, "a", 5, "stop")]
    add(scheduler, "a", [2])
    assert scheduler.commit(second, [6]) == []
    assert scheduler.schedule().spans[0].tokens == [2]


def test_a_span_keeps_its_pages_whatever_happens_to_the_request():
    rig = Rig(page_tokens=2)
    for index in range(4):
        rig.add(str(index), 1, 20 if index else 38)
    snapshots = [[list(span.pages) for span in rig.step().spans] for _ in range(40)]
    assert any(plan.moves for plan in rig.plans)
    assert [[list(span.pages) for span in plan.spans] for plan in rig.plans] == snapshots


def test_plans_out_of_order_are_refused():
    scheduler = Rig().scheduler
    add(scheduler, "a", [1])
    _, second = scheduler.schedule(), scheduler.schedule()
    with pytest.raises(RuntimeError, match="Two steps are uncommitted"):
        scheduler.schedule()
    with pytest.raises(RuntimeError, match="not the oldest"):
        scheduler.commit(second, [1])
    assert scheduler.commit(StepPlan(), []) == []


@pytest.mark.parametrize(
    ("request_id", "length", "max_tokens", "message"),
    [("a", 1, 1, "'a' has not ended"), ("b", 0, 1, "empty"), ("b", 1, 0, "max_tokens")],
)
def test_a_bad_request_is_refused_and_harms_no_other(request_id, length, max_tokens, message):
    rig = Rig()
    reply = rig.add("a", 5, 5)
    params = SamplingParams()
    params.max_tokens = max_tokens  # after its own check
    with pytest.raises(RequestError, match=message):
        rig.scheduler.add(request_id, [1] * length, params, 0, frozenset())
    rig.drain()
    assert reply.complete


def test_a_prompt_beyond_the_pool_is_refused_and_one_that_needs_the_experts_pages_runs():
    rig = Rig(36)
    assert rig.scheduler.pool_tokens == 512
    with pytest.raises(RequestError, match=r"600 tokens.*pool holds at most 512 tokens"):
        rig.add("too long", 600, 1)
    replies = [rig.add("short", 10, 5), rig.add("long", 511, 5)]
    rig.drain()
    assert all(reply.complete for reply in replies)
    assert sum(len(plan.revoked) for plan in rig.plans) == 8


@pytest.mark.parametrize("policy", ["auto", "threshold"])
@pytest.mark.parametrize("length", range(192 - 8, 192 + 9))
def test_a_prompt_near_the_ceiling_is_refused_or_read_once(policy, length):
    """Known fault 16: a request is admitted, almost read, and restarted, for ever."""
    rig = Rig(budget=32, memory_policy=policy)
    assert rig.scheduler.pool_tokens == 192
    if length >= 192:
        with pytest.raises(RequestError, match="192"):
            rig.add("a", length, None)
        return
    reply = rig.add("a", length, None)
    rig.drain(max_steps=25)
    assert reply.complete and len(reply.received) == 192 - length
    assert rig.tokens_run == 191


def test_two_requests_that_outgrow_the_pool_take_turns():
    rig = Rig(budget=32)
    older, younger = rig.add("older", 10, 124), rig.add("younger", 10, 124)  # each grows to 70% of it
    while not rig.scheduler.preemptions:
        plan = rig.step()
    assert tokens_by_request(plan) == {"older": 1}
    assert (rig.scheduler.num_running, rig.scheduler.num_waiting) == (1, 1)
    rig.drain(max_steps=100)
    assert older.complete and younger.complete
    assert rig.scheduler.preemptions == 1


def test_nobody_is_admitted_in_a_step_that_preempts():
    rig = Rig(page_tokens=1, budget=64)  # 48 tokens
    rig.add("older", 4, 30)
    rig.add("younger", 40, 8)
    for _ in range(3):
        rig.step()
    rig.add("tiny", 1, 1)
    assert tokens_by_request(rig.step()) == {"older": 1}
    assert tokens_by_request(rig.step()) == {"older": 1, "tiny": 1}


def test_max_tokens_reserves_nothing():
    rig = Rig()
    for index in range(10):
        rig.add(str(index), 4, None)
    assert len(rig.step().spans) == 10
    assert rig.scheduler.kv_usage == 10 / 48


def test_a_full_pool_computes_little_twice():
    rig = Rig(54, page_tokens=16, budget=512)
    lengths = random.Random(0)
    shapes = [(lengths.randint(10, 200), lengths.randint(10, 100)) for _ in range(120)]
    for index, shape in enumerate(shapes):
        rig.add(str(index), *shape)
    rig.drain()
    assert min(len(plan.spans) for plan in rig.plans[10:150]) > 12
    assert rig.tokens_run < 1.03 * sum(map(sum, shapes))


def test_a_burst_fills_its_passes():
    rig = Rig(1200, page_tokens=16, budget=16384)
    replies = [rig.add(str(index), 256, 8) for index in range(256)]
    for _ in range(4):
        assert sum(tokens_by_request(rig.step()).values()) == 16384
    rig.step()
    rig.commit()
    assert all(reply.received for reply in replies)


def test_streams_advance_in_every_pass_of_a_long_prompt():
    rig = Rig(40, budget=20)
    streams = {str(index): 1 for index in range(4)}
    for request_id in streams:
        rig.add(request_id, 2, 30)
    rig.step()
    rig.add("long", 160, 1)
    for _ in range(10):
        assert tokens_by_request(rig.step()) == {**streams, "long": 16}


def test_a_short_prompt_overtakes_long_ones_that_are_running_and_waiting():
    rig = Rig(80)
    rig.add("running", 400, 1)
    rig.add("waiting", 400, 1)
    assert tokens_by_request(rig.step()) == {"running": 64}
    rig.add("short", 10, 1)
    assert tokens_by_request(rig.step()) == {"short": 10, "running": 54}


def test_overtakers_leave_a_long_prompt_three_quarters_of_every_pass():
    rig = Rig(80)
    rig.add("long", 64 + 480, 1)
    rig.step()
    for index in range(100):
        rig.add(str(index), 4, 1)
    for _ in range(10):
        tokens = tokens_by_request(rig.step())
        assert (tokens["long"], len(tokens)) == (48, 5)


@pytest.mark.parametrize("limits", [{}, {"huge_pages": 80, "max_num_seqs": 2}], ids=["pages", "seats"])
def test_endless_short_requests_do_not_starve_a_long_one(limits):
    rig = Rig(**limits)
    rig.add("first", 4, 8)
    rig.step()
    long = rig.add("long", 190, 1)
    shorts = []
    for index in range(80):
        shorts.append(rig.add(str(index), 4, 8))
        rig.step()
    assert long.complete
    assert shorts[0].first_step < long.first_step
