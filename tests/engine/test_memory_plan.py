"""What gives way when RAM is short, at the sizes of gpt-oss-120b."""

from dataclasses import replace

import pytest

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sizing.machine import PROCESS_BYTES, READER_BYTES, CardRoom, MachineMemory
from rimuru.engine.sizing.plan import plan_memory
from rimuru.errors import StartupError
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB, MIB

SPEC = StandIn("standin:gpt-oss-120b").spec()


@pytest.fixture
def plan():
    """On a machine with so many GiB: what the model needs, and the host tier's bytes."""

    def make(total, available=None, pinnable=None, **settings):
        free = HostMemory((available or total) * GIB, "the machine's free RAM")
        machine = MachineMemory(ram=total * GIB, free=free, card=CardRoom(48 * GIB, GIB), pinnable=pinnable)
        made = plan_memory(SPEC, EngineConfig(**settings), machine)
        return made.needs, made.tier_bytes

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
    used = needs.store_bytes + needs.host_embedding_bytes + tier + PROCESS_BYTES
    assert 6 * GIB <= 56 * GIB - used < 6 * GIB + needs.geometry.expert_bytes[0]


def test_ram_that_others_use_is_not_counted(plan):
    needs, _ = plan(128, available=30)
    assert 27 * GIB < needs.store_bytes < 29 * GIB


def test_a_limit_that_was_asked_for_is_kept(plan):
    assert plan(56, expert_offload_limit=4000)[0].experts.offloadable == 4000


def test_the_disk_comes_in_only_where_the_card_cannot_hold_what_ram_lacks(plan):
    plans = {gib: plan(gib)[0] for gib in range(13, 70)}
    on_disk = [gib for gib, needs in plans.items() if needs.uses_disk]
    assert on_disk == list(range(13, on_disk[-1] + 1))
    assert plans[on_disk[-1] + 1].shares.permanent_bytes > 38 * GIB
    for gib in on_disk:
        used = plans[gib].store_bytes + plans[gib].host_embedding_bytes + PROCESS_BYTES + READER_BYTES
        assert 6 * GIB <= gib * GIB - used < 6 * GIB + 13 * MIB
        assert plans[gib].experts.permanent == 0


def test_expert_host_memory_bounds_the_store_and_less_ram_bounds_it_further(plan):
    assert not plan(128, expert_host_memory=60 * GIB)[0].uses_disk
    assert 0 <= 20 * GIB - plan(128, expert_host_memory=20 * GIB)[0].store_bytes < 13 * MIB
    assert plan(20, expert_host_memory=20 * GIB)[0].store_bytes == plan(20)[0].store_bytes
    needs, _ = plan(128, expert_host_memory=20 * GIB, expert_offload_limit=4000)
    assert needs.uses_disk and needs.experts.offloadable == 4000
    with pytest.raises(StartupError, match=r"is 1.00 GiB, but RAM must hold two layers' experts \(3.1\d GiB"):
        plan(128, expert_host_memory=GIB)
    with pytest.raises(
        StartupError, match=r"Nor does it fit with experts on the disk: .* would hold 3.1\d GiB"
    ):
        plan(11)


def test_a_model_beyond_host_memory_is_refused():
    with pytest.raises(StartupError, match=r"needed, and --host-memory is 512.00 MiB; raise it"):
        Engine(
            StandIn("standin:tiny"), EngineConfig(device="cpu", host_memory=512 * MIB, pool_memory=8 * MIB)
        )


def test_ranks_on_one_machine_need_its_ram_together():
    machine = MachineMemory(
        ram=256 * GIB, free=HostMemory(100 * GIB, "a limit"), card=CardRoom(48 * GIB, GIB)
    )
    config = EngineConfig(expert_offload_limit=SPEC.total_experts)
    assert plan_memory(SPEC, config, machine).needs.store_bytes > 50 * GIB
    assert 45 * GIB < plan_memory(SPEC, config, replace(machine, ranks=2)).needs.store_bytes < 49 * GIB
    machine = replace(machine, free=HostMemory(6 * GIB, "a limit"), ranks=2)
    with pytest.raises(StartupError, match=r"2 ranks, each with .* 6.00 GiB available under a limit"):
        plan_memory(SPEC, config, machine)


def test_a_limit_on_pinning_shrinks_the_tier_and_then_keeps_experts_on_the_card(plan):
    ample, whole_tier = plan(128)
    weights = ample.store_bytes + ample.host_embedding_bytes
    needs, tier = plan(128, pinnable=weights + GIB)
    assert needs == ample and 0 < tier < GIB < whole_tier
    needs, tier = plan(128, pinnable=32 * GIB)
    assert tier == 0 and 31.9 * GIB < needs.store_bytes + needs.host_embedding_bytes <= 32 * GIB


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pinnable": GIB}, r"not enough GPU memory.*CUDA can pin only 1.00 GiB.*WSL2"),
        ({"pinnable": 3 * GIB, "expert_offload_limit": 4000}, r"pin only 3.00 GiB: lower --expert-offload"),
    ],
)
def test_a_limit_on_pinning_that_cannot_be_met_is_named(plan, settings, message):
    with pytest.raises(StartupError, match=message):
        plan(128, **settings)
