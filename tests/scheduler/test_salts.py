"""A request finds, and waits for, only what was computed under its own salt."""

import pytest

from tests.scheduler.rig import Rig

pytestmark = pytest.mark.usefixtures("small_snapshots")
with_and_without_state = pytest.mark.parametrize("layers", [0, 2])
PROMPT = list(range(50))


def cached(rig, salt):
    reply = rig.add("alone", PROMPT, 1, salt=salt)
    rig.drain()
    assert reply.complete
    return reply.cached_tokens


@with_and_without_state
@pytest.mark.parametrize("tier", ["pool", "host"])
def test_a_prefix_is_found_under_its_salt_alone(layers, tier):
    rig = Rig(60, layers=layers, caching=True, host_pages=60)
    store, salts = rig.scheduler._store, [None, "a", "b", "\ud83d"]
    for salt in salts:
        assert cached(rig, salt) == 0
        while tier == "host" and store.idle_bytes:
            store.evict(save=True)
        rig.drain()
    assert all(cached(rig, salt) >= 32 for salt in salts)
    assert any(plan.restores for plan in rig.plans) == (tier == "host")


@with_and_without_state
@pytest.mark.parametrize(("salt", "step"), [("a", 3), ("b", 2)])
def test_a_prompt_in_flight_is_awaited_under_its_salt_alone(layers, salt, step):
    rig = Rig(60, layers=layers, caching=True, budget=128)
    rig.add("first", PROMPT, 1, salt="a")
    second = rig.add("second", PROMPT, 1, salt=salt)
    rig.drain()
    assert (second.first_step, second.cached_tokens > 0) == (step, salt == "a")


def test_a_salt_is_forgotten_with_its_last_prefix():
    rig = Rig(caching=True)
    for salt in range(40):
        cached(rig, str(salt))
    assert 0 < len(rig.scheduler._prefixes.roots) < 10
