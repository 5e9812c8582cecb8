from dataclasses import replace

import pytest

from benchmarks.plan_accuracy import machine_with
from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.models.registry import read_spec
from rimuru.plan import routing
from rimuru.plan.fit import fit
from rimuru.plan.machines import CPUS, GB, Machine, given_disk
from rimuru.plan.speed import Speeds
from rimuru.speculative import MAX_DRAFTS
from rimuru.utils.units import GIB

MACHINE = Machine()


def host(gpu, bus, cpu, both):
    """Plain rates, in GB/s."""
    return replace(MACHINE.rates(14), gpu_read=gpu * GB, bus=bus * GB, cpu_read=cpu * GB, host_read=both * GB)


H100, H200 = host(2987, 53, 121, 136), host(4175, 53.9, 102.5, 128.9)
H200_SLOW_BUS, H200_SLOW_CPU = host(4197, 46.9, 80.4, 110.5), host(4190, 54, 93.8, 116.8)
NO_TIER = {"max_num_batched_tokens": 8192, "kv_offloading_size": 0}
LONG_PASSES = NO_TIER | {"max_num_batched_tokens": 16384}


def spec_of(name):
    return StandIn(f"standin:{name}").spec()


def served_fit(name, cap, prefixes=0, **settings):
    """`prefixes` are the GiB that they held in the run. Most runs were too short to leave many."""
    config = EngineConfig(device_memory=cap and cap * GIB, **settings)
    fitted = fit(as_served(StandIn(f"standin:{name}"), config).spec(), config, MACHINE.card)
    return replace(fitted, prefix_bytes=int(prefixes * GIB))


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
    speeds = Speeds(fitted, H100)
    expected = [count / speeds.decode(count).step_seconds for count in (1, 16)]
    assert expected == pytest.approx([decode_1, decode_16], rel=0.15)
    assert 8192 / speeds.first_token_seconds(8192) == pytest.approx(prefill, rel=0.15)


@pytest.mark.parametrize(
    ("name", "cap", "settings", "rates", "decode", "prefill"),
    [  # tokens a second, by requests and by the prompt's length
        ("glm-4.7-flash", 32, {}, H200_SLOW_BUS, {1: 215, 16: 583}, {8192: 21162}),
        ("glm-5.3-flash-nvfp4:12", 24, NO_TIER, H200, {1: 316, 16: 786}, {8192: 15481}),
        ("minimax-m2.7-nvfp4:16", 16, NO_TIER, H200, {1: 415, 16: 595}, {8192: 16034}),
        ("nemotron-3-nano-30b-a3b-nvfp4", 12, NO_TIER, H200, {1: 358, 16: 751}, {8192: 35497}),
        ("nemotron-3-super-120b-a12b-nvfp4:22", 12, NO_TIER, H200, {1: 382, 16: 640}, {8192: 27693}),
        ("deepseek-v3-nvfp4:8", 24, NO_TIER, H200, {1: 300, 16: 950}, {8192: 14840}),
        ("deepseek-v4-flash:11", 24, {}, H200, {1: 294}, {}),
        ("deepseek-v4-flash:22", 24, {}, H200, {1: 117, 16: 196}, {8192: 6530}),
        ("deepseek-v4-flash:22", 24, {}, H200_SLOW_CPU, {1: 105, 16: 165}, {8192: 6582}),
        ("gemma-4-26b-a4b-nvfp4", 12, {}, H200, {}, {8192: 24635}),
        ("qwen3-30b-a3b:12", 32, LONG_PASSES | {"pool_memory": 7 * GIB}, H200, {4: 1727}, {32768: 71013}),
        (
            "qwen3-30b-a3b:12",
            None,
            LONG_PASSES | {"pool_memory": 16 * GIB, "memory_policy": "resident"},
            H200,
            {16: 6580},
            {8192: 170174},
        ),
    ],
)
def test_each_family_is_within_a_fifth_of_its_run_on_an_h200(name, cap, settings, rates, decode, prefill):
    speeds = Speeds(served_fit(name, cap, **settings), rates)
    assert {n: n / speeds.decode(n).step_seconds for n in decode} == pytest.approx(decode, rel=0.2)
    assert {n: n / speeds.first_token_seconds(n) for n in prefill} == pytest.approx(prefill, rel=0.2)


@pytest.mark.parametrize(
    ("name", "cap", "settings", "decode", "error"),
    [  # tokens a second by requests, as measured on an H100
        ("qwen3-30b-a3b", 32, {}, {4: 429, 64: 939, 256: 1553}, 0.12),
        ("qwen3-30b-a3b", None, {}, {1: 350, 4: 660, 16: 1314}, 0.12),
        ("qwen3-30b-a3b-q4_k_m", 12, {}, {4: 638}, 0.14),
        ("qwen3.5-122b-a10b-int4", 24, {}, {1: 103}, 0.12),
        ("qwen3.5-122b-a10b-int4", 24, {"dense_quantization": "int8"}, {1: 123, 16: 208}, 0.12),
    ],
)
def test_few_misses_and_quantised_dense_matrices_cost_what_was_measured(name, cap, settings, decode, error):
    speeds = Speeds(served_fit(name, cap, **settings), H100)
    assert {n: n / speeds.decode(n).step_seconds for n in decode} == pytest.approx(decode, rel=error)


@pytest.mark.parametrize(
    ("name", "threads", "prefixes", "decode_16"),
    [  # under 12 GiB and with no host tier, as measured on an H200
        ("qwen3-30b-a3b-q4_k_m", 6, 1.31, 348),
        ("qwen3-30b-a3b-q4_k_m", 14, 1.33, 440),
        ("qwen3.6-35b-a3b-nvfp4", 6, 0.79, 570),
        ("qwen3.6-35b-a3b-nvfp4", 14, 0.79, 709),
        ("gemma-4-26b-a4b-nvfp4", 6, 0.57, 318),
        ("gemma-4-26b-a4b-nvfp4", 14, 0.57, 385),
    ],
)
def test_a_smaller_machine_is_within_a_fifth_of_its_run(name, threads, prefixes, decode_16):
    fitted = served_fit(name, 12, prefixes, cpu_threads=threads, max_num_seqs=16, kv_offloading_size=0)
    speeds = Speeds.on(machine_with(4163, 45.8, 73.6, 87.6), fitted)
    assert 16 / speeds.decode(16).step_seconds == pytest.approx(decode_16, rel=0.2)


def test_a_few_threads_get_their_share_of_the_rams_rate_and_no_more():
    slow = machine_with(4163, 45.8, 70, 87.6)
    assert [slow.rates(threads).cpu_read / GB for threads in (0, 6, 14, 28)] == pytest.approx([0, 30, 70, 70])
    assert Machine(cpu=CPUS["server"]).rates(2).cpu_read == pytest.approx(18.6 * GB)
    assert Machine(cpu=replace(MACHINE.cpu, threads=0)).rates(0).cpu_read == 0


def test_without_a_host_tier_prefixes_take_the_room_that_they_took_in_a_run():
    def planned(tier):
        config = EngineConfig(device_memory=12 * GIB, kv_offloading_size=tier)
        return fit(spec_of("qwen3-30b-a3b-q4_k_m"), config, MACHINE.card)

    bare, small, ample = map(planned, (0, 0.5, None))
    assert [each.prefix_bytes / GIB for each in (bare, small, ample)] == pytest.approx(
        [1.42, 0.92, 0], abs=0.06
    )
    assert Speeds(bare, H200).decode(16).misses == pytest.approx(836, rel=0.05)
    assert bare.longest_context == ample.longest_context
    assert bare.slots_beside(1, bare.pool_tokens) == bare.slots.least


@pytest.mark.parametrize(
    ("name", "settings", "requests", "misses"),
    [  # in a step under 24 GiB, as measured on an H200
        ("deepseek-v4-flash:22", {}, 1, 28.3),  # half of them in the layers that route by a table
        ("deepseek-v4-flash:22", {}, 16, 695),
        ("glm-5.3-flash-nvfp4:12", NO_TIER, 16, 143),
    ],
)
def test_misses_are_near_what_was_measured(name, settings, requests, misses):
    decode = Speeds(served_fit(name, 24, **settings), H200).decode(requests)
    assert decode.misses == pytest.approx(misses, rel=0.15)


@pytest.mark.parametrize(
    ("name", "cap", "by_drafts", "gain"),
    [  # one request's tokens a second, as measured on an H200
        ("qwen3.5-35b-a3b-int4", 16, {0: 405, 2: 439, 3: 499, 4: 479}, 1.23),
        ("qwen3.8-flash-next-nvfp4", 32, {0: 146, 2: 153, 3: 158}, 1.08),
    ],
)
def test_drafts_gain_about_what_was_measured(name, cap, by_drafts, gain):
    settings = {"language_model_only": True, "max_model_len": 32768, "max_num_batched_tokens": 4096}
    speeds = Speeds(served_fit(f"{name}+mtp80", cap, **settings), H200)
    one, batch = speeds.decode(1), speeds.decode(16)
    alone = [speeds.drafted_speed(one, drafts) for drafts in range(MAX_DRAFTS + 1)]
    assert {drafts: alone[drafts] for drafts in by_drafts} == pytest.approx(by_drafts, rel=0.2)
    assert max(alone) / alone[0] == pytest.approx(gain, rel=0.1)
    assert speeds.drafted_speed(batch, 1) == pytest.approx(speeds.drafted_speed(batch, 0), rel=0.1)


def test_a_model_whose_layers_are_all_dense_gains_from_drafts_too():
    config = {"model_type": "glm4_moe", "dtype": "bfloat16", "head_dim": 128, "first_k_dense_replace": 46}
    spec = read_spec(config).with_draft_head()
    speeds = Speeds(fit(spec, EngineConfig(), MACHINE.card), H100)
    plain = speeds.decode(1)
    assert not spec.expert_layers
    assert speeds.drafted_speed(plain, 3) > 1.5 * speeds.drafted_speed(plain, 0)


@pytest.mark.parametrize(("store", "step", "prompt"), [(None, 0.0052, 0.34), (int(6.05 * GIB), 0.0509, 6.15)])
def test_8_gib_are_within_a_fifth_of_their_runs_with_the_disk_tier_and_without(store, step, prompt):
    fitted = served_fit("qwen3-30b-a3b-q4_k_m", 8, expert_host_memory=store, **NO_TIER)
    speeds = Speeds.on(Machine(disk=given_disk(1.58)), fitted)
    expected = 1 / speeds.decode(1).step_seconds, 8192 / speeds.first_token_seconds(8192)
    assert expected == pytest.approx((1 / step, 8192 / prompt), rel=0.2)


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


@pytest.mark.parametrize(
    ("name", "cap", "pool"),
    [  # GiB, as measured on an H200
        ("nemotron-3-super-120b-a12b-nvfp4:22", 12, 5.10),
        ("qwen3.6-35b-a3b-nvfp4", 12, 8.35),
        ("deepseek-v3-nvfp4:8", 24, 14.17),
    ],
)
def test_the_pool_loses_only_the_largest_blocks_activations(name, cap, pool):
    fitted = served_fit(name, cap, max_num_batched_tokens=8192)
    assert fitted.pool_bytes / GIB == pytest.approx(pool, abs=0.15)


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
