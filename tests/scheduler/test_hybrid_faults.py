"""Faults of recurrent state that other engines shipped."""

from random import Random

import pytest

from rimuru.errors import RequestError
from tests.scheduler.fake_device import VOCAB_SIZE
from tests.scheduler.rig import MANY_EXPERTS, Rig

pytestmark = pytest.mark.usefixtures("small_snapshots")
with_and_without_tier = pytest.mark.parametrize("host_pages", [0, 30])


def hybrid(huge_pages=19, **settings):
    return Rig(huge_pages, **{"layers": 3, "caching": True, "budget": 32} | settings)


@with_and_without_tier
def test_prompts_near_the_ceiling_are_refused_or_read_once(host_pages):
    """Known fault 16: a request is admitted, almost read, and restarted, for ever."""
    rig = hybrid(host_pages=host_pages)  # each prompt also meets what those before it left cached
    ceiling = rig.scheduler.pool_tokens
    assert ceiling == 192
    for length in range(ceiling - 8, ceiling):
        rig.plans.clear()
        reply = rig.add("a", length, None)
        rig.drain(max_steps=25)
        assert reply.complete and rig.tokens_run == ceiling - 1
    for length in range(ceiling, ceiling + 9):
        with pytest.raises(RequestError, match="192"):
            rig.add("a", length, None)


@with_and_without_tier
@pytest.mark.parametrize("caching", [False, True])
def test_two_requests_that_outgrow_the_pool_take_turns(caching, host_pages):
    """Known fault 16. Each grows to 70% of the pool, and a tier spares the younger from starting again."""
    rig = hybrid(host_pages=host_pages, caching=caching)
    replies = [rig.add(name, 10, 124) for name in ("older", "younger")]
    rig.drain(max_steps=250)
    assert all(reply.complete for reply in replies)
    assert rig.scheduler.preemptions == 1
    assert (rig.tokens_run == 2 * 133) == bool(host_pages)


@pytest.mark.parametrize("caching", [False, True])
def test_a_state_is_found_although_every_huge_page_holds_some_kv(caching):
    """Known fault 17: admission counts free bytes, and then the allocation fails."""
    rig = hybrid(
        20,
        layers=1,
        page_tokens=1,
        kv_per_expert=8,
        caching=caching,
        memory_policy="fixed",
        resident_experts=4,
    )
    replies = [rig.add(str(index), 1, 30) for index in range(4)]  # their pages alternate
    for _ in range(26):
        rig.step()
    for index in range(1, 4):
        rig.abort(str(index))
    late = [rig.add(f"late {index}", 1, 3) for index in range(8)]
    rig.plans.clear()
    for _ in range(4):
        rig.step()
    assert max(len(plan.spans) for plan in rig.plans) == 9
    assert any("kv" in plan.moves for plan in rig.plans)
    rig.drain()
    assert all(reply.complete for reply in (replies[0], *late))


@with_and_without_tier
def test_cancelled_requests_leak_no_state(host_pages):
    """Known fault 18: state that was taken for a prefix hit is not freed when the request is aborted."""
    rig, random = hybrid(40, experts=MANY_EXPERTS, host_pages=host_pages), Random(0)
    prefix = random.choices(range(VOCAB_SIZE), k=41)
    replies = {
        str(index): rig.add(str(index), prefix + random.choices(range(VOCAB_SIZE), k=20), 4)
        for index in range(200)
    }
    while rig.scheduler.num_waiting > 1:
        rig.step()
        started = {span.request_id for plan in rig.plans for span in plan.spans}
        queued = [name for name in replies if name not in started]
        if queued and int(queued[0]) % 3 == 2:  # it leads the queue, so it has met the cache
            rig.abort(queued[0])
            del replies[queued[0]]
    rig.drain()
    assert len(replies) < 150 and all(reply.complete for reply in replies.values())
    assert sum(reply.cached_tokens >= 40 for reply in replies.values()) > 120
    held = rig.scheduler.pool_bytes()
    assert held["kv"] == held["ssm"] == held["conv"] == 0
    assert held["prefix"] + rig.scheduler.host_tier_bytes > 0
    rig.scheduler._manager._quota = 0
    rig.drain()
    assert rig.scheduler.pool_bytes()["experts"] == rig.allocator.total_bytes
