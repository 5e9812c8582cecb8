"""The cost model's choices, with real models' sizes and the measured machine's rates."""

import logging
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np
import pytest

from rimuru.bench.traces import Arrival
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.engine.sizing.governing import make_governor
from rimuru.memory.shares import ExpertCounts
from rimuru.models.registry import read_spec
from rimuru.plan import fit as fitting
from rimuru.plan import routing
from rimuru.plan.machines import Machine
from rimuru.plan.simulation import Simulation
from rimuru.plan.speed import Speeds
from rimuru.scheduler.policy.governor import BatchStats
from rimuru.scheduler.policy.popularity import Popularity
from rimuru.utils.units import GIB

JUST_FITS, HALF_FITS = "qwen1.5-moe-a2.7b:6", "qwen3-30b-a3b:12"  # a quarter of each, for a pool of 7 GiB
RATES = Machine().rates(14)
_lengths = Random(0)
BURST = [Arrival(0, _lengths.randint(20, 180), _lengths.randint(20, 560)) for _ in range(256)]


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(routing, "_LOGITS_PER_STEP", 2048)


def fit(model, **settings):
    config = EngineConfig(
        pool_memory=7 * GIB, expert_packing="off", **settings
    )  # as the figures were measured
    return fitting.fit(StandIn(f"standin:{model}").spec(), config, Machine().card)


def governor(model, rates=RATES, **settings):
    fitted = fit(model, **settings)
    return make_governor(fitted.spec, fitted.needs, fitted.config, rates, on_gpu=True)


def serve(fitted, arrivals, rations=True, in_turn=False):
    simulation = Simulation(fitted, Speeds(fitted, RATES))
    simulation.scheduler.governor.rations &= rations
    outcome = simulation.run(arrivals, in_turn, lambda: None)
    assert outcome.output_tokens == sum(arrival.output_tokens for arrival in arrivals)
    return outcome, simulation


def test_where_the_model_just_fits_experts_yield_only_part_of_the_way():
    (governed, _), (unbounded, _), (resident, _) = (
        serve(fit(JUST_FITS), BURST),
        serve(fit(JUST_FITS), BURST, rations=False),
        serve(fit(JUST_FITS, memory_policy="resident"), BURST),
    )
    assert governed.seconds < 0.9 * unbounded.seconds and governed.seconds < 0.97 * resident.seconds
    assert governed.preemptions > 0 == unbounded.preemptions


@pytest.mark.parametrize(("requests", "prompt"), [(256, 512), (64, 2000)])
def test_where_most_steps_miss_anyway_a_flood_runs_at_once(requests, prompt):
    outcome, _ = serve(fit(HALF_FITS, max_num_batched_tokens=16384), [Arrival(0, prompt, 16)] * requests)
    assert (outcome.peak_running, outcome.preemptions) == (requests, 0)


def test_a_batch_size_that_once_missed_badly_gets_another_chance():
    forecast = governor(HALF_FITS).forecast
    usual = {requests: forecast.margins(requests, 780) for requests in (1, 2)}
    for requests, times, steps in ((2, 4, 32), (1, 1, 640)):
        for _ in range(steps):
            forecast.observe_decode(requests, 256, 780, 0.002, times * usual[requests].misses)
        slower = forecast.margins(2, 780).seconds / usual[2].seconds
        assert slower > 2 if times > 1 else slower < 1.1


def test_a_target_trades_throughput_for_each_streams_speed():
    arrivals = [replace(arrival, seconds=index / 20) for index, arrival in enumerate(BURST[:48])]
    free, loose, tight = (serve(fit(HALF_FITS, target_tpot_ms=ms), arrivals)[0] for ms in (None, 12, 5))
    assert free.mean_tpot_seconds > 0.02 and free.seconds < tight.seconds
    assert 0.008 < loose.mean_tpot_seconds < 0.0126 and 0.003 < tight.mean_tpot_seconds < 0.00525


def test_a_target_that_nothing_meets_starves_nobody_and_is_reported_once(caplog):
    with caplog.at_level(logging.WARNING):
        outcome, _ = serve(fit(HALF_FITS, target_tpot_ms=0.01), [Arrival(0, 10, 300)] * 3)
    assert outcome.peak_running == 1
    assert [record.getMessage().partition(",")[0] for record in caplog.records] == [
        "--target-tpot-ms is 0.01"
    ]


def test_steps_that_have_run_correct_the_forecast():
    forecast = governor(HALF_FITS).forecast
    seconds, margins = forecast.decode_seconds(16, 4096, 780), forecast.margins(16, 780)
    for _ in range(64):
        forecast.observe_decode(16, 4096, 780, 3 * seconds, margins.misses)
    assert forecast.decode_seconds(16, 4096, 780) == pytest.approx(3 * seconds)
    for _ in range(256):
        forecast.observe_decode(16, 4096, 780, 3 * seconds, margins.misses / 4)
    assert forecast.margins(16, 780).per_slot == pytest.approx(margins.per_slot / 4, rel=0.3)


def test_the_routing_seen_and_the_machines_rates_decide_how_far_experts_yield():
    def admits(scores=None, rates=RATES):
        made = governor(JUST_FITS, rates)
        if scores is not None:
            made.forecast.popularity.learn(np.tile(scores, 6) * 1e6)
        return made.admits(BatchStats(80, 80 * 300, 345, 70, 70 / 80, displaces=True), resuming=True)

    even, skewed = np.ones(60), np.arange(60) >= 20
    assert admits() and admits(skewed) and not admits(even)
    assert not admits(rates=replace(RATES, bus=3e9, cpu_read=0))


def test_only_offloadable_experts_can_be_missed():
    popularity = Popularity(ExpertCounts(total=8, offloadable=2, floor=1), layers=2, top_k=1)
    popularity.learn(1e9 * np.array([0.5, 0.25, 0, 0, 0.25, 0.25, 0.25, 0.5]))
    assert popularity.traffic(2, 0, slots=1).missed == pytest.approx((1 - 0.75**2) / 2, rel=1e-3)
    assert popularity.traffic(2, 0, slots=2).missed == 0


def test_a_prompt_is_streamed_where_that_is_quicker():
    def streams(tokens, slots=3100, **rates):
        return governor("qwen3-30b-a3b", replace(RATES, **rates)).streams(0, tokens, slots)

    assert streams(8192) and not streams(100)
    assert streams(4096, gpu_flops=100e12, cpu_read=0)  # a slower card has more work to hide
    assert not streams(4096, gpu_flops=100e12, bus=10e9)  # the CPU lane spares a slow bus
    assert not any(streams(tokens, slots=6144) for tokens in range(3000, 16000, 500))  # none is missing
    assert not streams(8192, slots=128)  # there is no room for two buffers


@pytest.mark.parametrize("layers", [8, 12, 24, 48])
@pytest.mark.parametrize(("tokens", "cpu_read"), [(3840, 0), (8192, 0), (8192, 90e9), (16384, 90e9)])
def test_a_long_pass_that_the_cpu_cannot_share_is_streamed_at_any_depth(layers, tokens, cpu_read):
    model = governor(f"qwen3-30b-a3b:{layers}", replace(RATES, cpu_read=cpu_read))
    assert model.streams(0, tokens, slots=65 * layers)


@contextmanager
def steps_taken():
    """Each simulated step's decoding requests, prompt tokens and seconds."""
    steps, step = [], Speeds.step

    def noted(self, decoding, context, chunks, *rest):
        taken = step(self, decoding, context, chunks, *rest)
        steps.append((decoding, sum(tokens for tokens, _ in chunks), taken.seconds))
        return taken

    with mock.patch.object(Speeds, "step", noted):
        yield steps


def prompt_passes(arrivals, **rates):
    """The prompt tokens and the seconds of each step that reads a long prompt, on a whole model."""
    config = EngineConfig(device_memory=32 * GIB)
    fitted = fitting.fit(StandIn("standin:qwen3-30b-a3b").spec(), config, Machine().card)
    with steps_taken() as steps:
        Simulation(fitted, Speeds(fitted, replace(RATES, **rates))).run(arrivals, False, lambda: None)
    return zip(*((tokens, seconds) for _, tokens, seconds in steps if tokens > 2048), strict=True)


STREAM, LONG_PROMPT = Arrival(0, 16, 256), Arrival(0.2, 30000, 1)


@pytest.mark.parametrize(("gpu_flops", "share"), [(RATES.gpu_flops, 0.75), (165e12, 0.4)])
def test_a_long_prompt_holds_up_streams_for_less_at_little_cost(gpu_flops, share):
    tokens, alone = prompt_passes([LONG_PROMPT], gpu_flops=gpu_flops)
    _, beside = prompt_passes([STREAM, LONG_PROMPT], gpu_flops=gpu_flops)
    assert tokens == (16384, 13616)
    assert max(beside) < share * max(alone) and sum(beside) < 1.1 * sum(alone)


def test_a_pass_that_waits_for_the_bus_is_not_divided():
    tokens, seconds = prompt_passes([STREAM, LONG_PROMPT], bus=12e9)
    assert tokens == (16383, 13617) and min(seconds) > 1


def test_several_prompts_are_read_in_whole_passes():
    tokens, seconds = prompt_passes([STREAM, *[Arrival(0.2, 8000, 1)] * 6], gpu_flops=165e12)
    assert tokens == (16383, 16383, 15234) and min(seconds) > 1


@pytest.mark.parametrize(("loading", "parts"), [("auto", 2), ("stream", 2), ("demand", 1)])
def test_parts_are_priced_by_the_lanes_that_will_serve_them(loading, parts):
    made = governor("qwen3-30b-a3b", replace(RATES, cpu_read=0), expert_loading=loading)
    assert made.pass_parts(1, 16383, 16384, slots=4000) == parts


def test_a_dense_models_pass_takes_time_too():
    config = {"model_type": "glm4_moe", "dtype": "bfloat16", "head_dim": 128, "first_k_dense_replace": 46}
    fitted = fitting.fit(read_spec(config), EngineConfig(), Machine().card)
    dense = Speeds(fitted, replace(RATES, gpu_flops=165e12)).new_governor()
    assert dense.is_long(1, 8192, slots=0) and dense.pass_parts(1, 8192, 0, slots=0) == 2


def test_a_long_pass_on_demand_is_priced_as_it_was_measured():
    forecast = governor(HALF_FITS, replace(RATES, bus=42.9e9)).forecast
    assert forecast.pass_seconds(0, 8192, 780, streamed=False) == pytest.approx(0.42, rel=0.1)


@pytest.mark.parametrize("reused", [True, False])
def test_without_a_host_tier_prefixes_keep_what_they_earn(reused):
    fitted = replace(fit(HALF_FITS), tier_bytes=0)
    users = [tuple(range(100 * user, 100 * user + 32)) for user in range(6)]  # 5.4% of the pool each
    turns = [Arrival(0, 16384, 2, blocks if reused else ()) for blocks in users for _ in range(3)]
    _, simulation = serve(fitted, turns, in_turn=True)
    share = simulation.timeline[-2].pool_bytes["prefix"] / fitted.pool_bytes
    assert share > 0.25 if reused else 0.1 < share < 0.15


def test_finished_requests_do_not_push_preempted_ones_out_of_the_host_tier():
    fitted = replace(fit(JUST_FITS, memory_policy="resident"), tier_bytes=GIB)
    with steps_taken() as steps:
        outcome, _ = serve(fitted, BURST)
    run = [decoding + tokens for decoding, tokens, _ in steps]
    needed = sum(each.prompt_tokens + each.output_tokens - 1 for each in BURST)
    # A resumed request computes again no more than its last, partial page.
    assert outcome.preemptions > 5 and needed <= sum(run) <= needed + 32 * outcome.preemptions
