"""What gives way when RAM is short, at the sizes of gpt-oss-120b."""

from types import SimpleNamespace

import pytest

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sizing import budget, host_budget
from rimuru.errors import StartupError
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB, MIB

SPEC = StandIn("standin:gpt-oss-120b").spec()


@pytest.fixture
def plan(monkeypatch):
    """On a machine with so many GiB: what the model needs, and the host tier's bytes."""

    def make(total, available=None, **settings):
        free = HostMemory((available or total) * GIB, "the machine's free RAM")
        monkeypatch.setattr(host_budget.psutil, "virtual_memory", lambda: SimpleNamespace(total=total * GIB))
        monkeypatch.setattr(host_budget, "available_host_memory", lambda: free)
        config = EngineConfig(**settings)
        room = host_budget.room(config)
        needs = budget.assess(SPEC, host_budget.limit_offloading(SPEC, config, room), on_gpu=True)
        tier = budget.asked_host_tier_bytes(needs, config)
        return needs, tier or budget.default_host_tier_bytes(needs, 12 * GIB, room)

    return make


def test_the_host_tier_shrinks_before_any_expert_stays_on_the_device(plan):
    (ample, whole_tier), (short, small_tier) = plan(128), plan(68)
    assert ample.experts.permanent == short.experts.permanent == 0
    assert 0 < small_tier < 2 * GIB < whole_tier


@pytest.mark.parametrize(
    ("machine", "settings"),
    [(56, {}), (128, {"host_memory": 56 * GIB}), (56, {"kv_offloading_size": 1})],
)
def test_experts_stay_on_the_device_so_that_6_gib_are_left(plan, machine, settings):
    needs, tier = plan(machine, **settings)
    used = needs.store_bytes + needs.host_embedding_bytes + tier + host_budget.PROCESS_BYTES
    assert 6 * GIB <= 56 * GIB - used < 6 * GIB + needs.geometry.expert_bytes


def test_ram_that_others_use_is_not_counted(plan):
    needs, _ = plan(128, available=30)
    assert 27 * GIB < needs.store_bytes < 29 * GIB


def test_a_limit_that_was_asked_for_is_kept(plan):
    assert plan(56, expert_offload_limit=4000)[0].experts.offloadable == 4000


def test_a_model_beyond_host_memory_is_refused():
    with pytest.raises(StartupError, match=r"needed, and --host-memory is 512.00 MiB; raise it"):
        Engine(
            StandIn("standin:tiny"), EngineConfig(device="cpu", host_memory=512 * MIB, pool_memory=8 * MIB)
        )
