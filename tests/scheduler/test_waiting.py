"""A request that waits for memory does not hold up much smaller ones."""

import pytest

from tests.scheduler.rig import Rig

HISTORY = [1] * 250


@pytest.fixture
def rig():
    """A stream holds half of the pool, and the history lies in the host tier."""
    rig = Rig(12, page_tokens=16, budget=512, caching=True, host_pages=60)
    assert rig.scheduler.pool_tokens == 512
    rig.serve(HISTORY)
    rig.add("stream", 270, 200)
    rig.step()
    return rig


def steps_until_complete(rig, reply):
    start = len(rig.plans)
    while not reply.complete:
        rig.step()
    return len(rig.plans) - start


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("oldest", [[*HISTORY, 2, 2], 300], ids=["cached", "new"])
def test_small_requests_keep_passing_those_that_do_not_fit(rig, oldest, length):
    """A cached one has few tokens to compute, but needs memory for all."""
    waiting = [rig.add("oldest", oldest, 1), rig.add("cached", [*HISTORY, 3], 1)]
    for _ in range(20):
        assert steps_until_complete(rig, rig.add("small", length, 1)) <= 3
    assert not any(reply.received for reply in waiting)
    rig.drain()
    assert all(reply.complete for reply in waiting)
    assert waiting[1].cached_tokens > 200


def test_they_stop_passing_once_nothing_older_runs(rig):
    oldest = rig.add("oldest", 500, 1)
    for index in range(230):
        rig.add(str(index), 5, 8)
        rig.step()
    assert oldest.complete
