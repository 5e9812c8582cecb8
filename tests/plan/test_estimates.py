import pytest

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.plan import routing
from rimuru.plan.fit import fit
from rimuru.plan.machines import Machine
from rimuru.plan.speed import Speeds
from rimuru.utils.units import GIB

MACHINE = Machine()


def spec_of(name):
    return StandIn(f"standin:{name}").spec()


@pytest.mark.parametrize(
    ("name", "cap", "decode_1", "decode_16", "prefill"),
    [  # as measured on an H100
        ("qwen3-30b-a3b", 32, 278, 745, 22897),
        ("qwen3-30b-a3b-q4_k_m", 12, 331, 870, 36394),
        ("gemma-4-26b-a4b-nvfp4", 12, 270, 664, 23930),
    ],
)
def test_speeds_are_near_what_was_measured(name, cap, decode_1, decode_16, prefill):
    fitted = fit(spec_of(name), EngineConfig(device_memory=cap * GIB), MACHINE.card)
    speeds = Speeds(fitted, MACHINE.rates(14))
    expected = [count / speeds.decode(count).step_seconds for count in (1, 16)]
    assert expected == pytest.approx([decode_1, decode_16], rel=0.15)
    assert 8192 / speeds.first_token_seconds(8192) == pytest.approx(prefill, rel=0.15)


@pytest.mark.parametrize(
    ("name", "cap", "prefill"),
    [  # as measured on an H100
        ("qwen3-30b-a3b", 32, 13433),
        ("qwen3-30b-a3b-int8", 16, 22781),
        ("qwen3.5-122b-a10b-int4", 24, 7949),
        ("gpt-oss-120b", 24, 9357),
    ],
)
def test_prompts_that_wait_for_the_bus_are_near_what_was_measured(name, cap, prefill):
    config = EngineConfig(device_memory=cap * GIB, expert_packing="off", language_model_only=True)
    speeds = Speeds(fit(spec_of(name), config, MACHINE.card), MACHINE.rates(14))
    assert 8192 / speeds.first_token_seconds(8192) == pytest.approx(prefill, rel=0.05)


@pytest.mark.parametrize(
    ("name", "cap", "packing", "pool", "ram"),
    [  # GiB, as measured on an H100
        ("qwen3-30b-a3b", 32, "auto", 27.9, 47.7),
        ("qwen3-30b-a3b", 32, "off", 27.9, 60.4),
        ("qwen3-30b-a3b-int8", 16, "auto", 12.0, 33.5),
        ("qwen3.5-122b-a10b-int4", 24, "auto", 11.4, 63.3),
        ("gpt-oss-120b", 24, "auto", 19.2, 63.8),
    ],
)
def test_memory_is_near_what_was_measured(name, cap, packing, pool, ram):
    config = EngineConfig(device_memory=cap * GIB, expert_packing=packing, language_model_only=True)
    fitted = fit(spec_of(name), config, MACHINE.card)
    assert (fitted.pool_bytes / GIB, fitted.host_bytes / GIB) == pytest.approx((pool, ram), abs=0.35)


def test_a_ranks_prompt_is_near_what_was_measured_without_collectives():
    config = EngineConfig(device_memory=32 * GIB, tensor_parallel_size=8)
    speeds = Speeds(fit(spec_of("qwen3.5-122b-a10b-int4"), config, MACHINE.card), MACHINE.rates(2))
    collectives = speeds.new_governor().forecast.costs.collective_seconds(8192)
    assert speeds.first_token_seconds(8192) - collectives == pytest.approx(0.105, rel=0.1)


@pytest.mark.parametrize(("requests", "touched", "fetches"), [(4, 20.7, 14.2), (16, 49.9, 16.3)])
def test_routing_is_that_of_the_stand_ins_own_routers(requests, touched, fetches):
    traffic = routing.SampledRouting(spec_of("qwen3-30b-a3b"), requests, 0).traffic(int(0.4 * 6144))
    assert 100 * traffic.used / 128 == pytest.approx(touched, abs=1)
    assert 100 * traffic.missed / (8 * requests) == pytest.approx(fetches, abs=1)


def test_experts_that_are_resident_for_good_are_no_better_than_chance():
    spec = spec_of("tiny")
    traffic, adaptive = routing.SampledRouting(spec, 4, 16).traffic(16), routing.SampledRouting(spec, 4, 0)
    assert traffic.missed == pytest.approx(0.75 * traffic.used, rel=0.15)
    assert adaptive.traffic(16).missed < 0.9 * traffic.missed
    assert adaptive.traffic(64).missed == 0
