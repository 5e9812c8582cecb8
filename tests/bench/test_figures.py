"""The arithmetic, on recorded times and counters."""

import json

import pytest

from rimuru.bench.counters import Activity, activity
from rimuru.bench.describing import describe_rates
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.fixed_reply import FixedReply
from rimuru.bench.limits import WeightSizes, limit, mean_step
from rimuru.bench.rates import ProbedRates
from rimuru.bench.timing import decode_rate, longest_gap
from rimuru.checkpoint.standin.source import StandIn
from rimuru.utils.units import GIB, MIB
from tests.support.mock_stream_server import metrics_text

QWEN3 = WeightSizes.of(StandIn("standin:qwen3-30b-a3b").spec(), "bfloat16")
H100 = ProbedRates(bus=48.5e9, cpu=114e9, bus_beside_cpu=49e9, cpu_beside_bus=101e9, device_memory=3e12)


def replay(chunks, count, checked=True, usage=None):
    """`chunks` are (time, text); the right reply is t1, t2, ..."""
    stream = FixedReply([0], count, range(1, count + 1) if checked else None)
    for time, text in chunks:
        stream.receive(json.dumps({"choices": [{"text": text}]}).encode(), time)
    stream.receive(json.dumps({"choices": [], "usage": {"completion_tokens": usage or count}}).encode(), 1e9)
    stream.receive(b"[DONE]", 1e9)
    return stream


def arriving(times):
    return replay([(time, f" t{n}") for n, time in enumerate(times, 1)], len(times))


def test_only_the_window_in_which_all_decode_counts():
    early = arriving([0, 5, 10, 10.1, 10.2, 10.3])
    late = arriving([10, 10.1, 10.2, 10.3, 10.31, 10.32])
    assert decode_rate([early, late]) == pytest.approx(20)


def test_a_step_whose_tokens_arrive_spread_out_does_not_lower_the_rate():
    streams = [arriving([step / 4 + n / 1000 for step in range(6)]) for n in range(64)]
    assert decode_rate(streams) == pytest.approx(256)


def test_a_stalled_stream_lowers_the_rate():
    steady, stalled = arriving(range(11)), arriving([0, 100])
    assert decode_rate([steady, stalled]) == pytest.approx(1.01)


def test_streams_that_never_overlap_give_no_figure():
    with pytest.raises(CaseError, match="never all decoded"):
        decode_rate([arriving([0, 1]), arriving([2, 3])])


def test_tokens_are_counted_by_words_however_they_are_chunked():
    stream = replay([(0, ""), (1, "t1"), (2, " t2 t3 t"), (3, "4 t5"), (9, "")], 5)
    assert (stream.ttft, decode_rate([stream])) == (1, 2)


def test_a_real_models_tokens_are_counted_by_its_usage():
    stream = replay([(0, "Hel"), (1, "lo the"), (2, "re")], 6, checked=False)
    assert decode_rate([stream]) == 2


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["t1", " t3"], "token 2 is 't3' and should be 't2'"),
        (["t1", " t2", "0"], "token 2 is 't20' and should be 't2'"),
        (["t1", " t"], "token 2 is 't' and should be 't2'"),
        (["t1"], "token 2 is '<end>' and should be 't2'"),
        (["t1 t2", " t3"], "token 3 is 't3' and should be '<end>'"),
    ],
)
def test_a_wrong_missing_or_extra_token_is_named(texts, message):
    with pytest.raises(BenchError, match=f"WRONG TOKEN.*{message}"):
        replay(enumerate(texts), 2)


def test_a_real_reply_that_ends_early_is_an_error():
    with pytest.raises(BenchError, match="ignore_eos"):
        replay([(0, "Bye")], 48, checked=False, usage=1)


@pytest.mark.parametrize("data", [b'{"error": {"message": "out of memory"}}', b"<html>", b"[]"])
def test_an_event_that_is_no_token_is_shown(data):
    with pytest.raises(BenchError, match="instead of a token") as caught:
        FixedReply([0], 1, None).receive(data, 0)
    assert data.decode() in str(caught.value)


def test_the_longest_gap_includes_the_one_that_the_prompt_arrived_in():
    streams = [arriving([0, 5, 5.1, 5.2, 6.0, 6.1]), arriving([0, 5, 5.1, 6.0, 6.1])]
    assert longest_gap(streams, since=5.15) == pytest.approx(0.9)


def test_a_step_is_split_by_the_counters_growth_within_the_windows():
    done = activity([(metrics_text(7), metrics_text(17)), (metrics_text(50), metrics_text(80))])
    step = mean_step(done, seconds=0.2)
    assert (step.count, step.expert_uses) == (40, {"resident": 5, "fetch": 2, "cpu": 1, "stream": 0})
    assert (step.wall_ms, step.experts_ms, step.other_ms, step.host_ms) == pytest.approx((5, 3, 1, 1))
    assert (step.bus_busy, step.cpu_busy) == pytest.approx((0.4, 0.2))
    assert done.pool_bytes["kv"] == 4096


def test_weight_sizes_are_the_real_models():
    assert (QWEN3.expert, QWEN3.all_experts) == (9 * MIB, 54 * GIB)
    norms = 2048 + 48 * 2 * (2048 + 128)  # in float32
    assert (QWEN3.dense, QWEN3.state) == (2 * (30_532_122_624 - 151_936 * 2048 + norms) - 54 * GIB, 0)


def test_a_hybrids_step_reads_and_writes_every_requests_state():
    sizes = WeightSizes.of(StandIn("standin:qwen3.5-35b-a3b").spec(), "bfloat16")
    assert (sizes.all_experts, sizes.state) == (60 * GIB, 30 * (2 * MIB + 3 * 16 * 1024))
    found = limit(two_steps(), 2 * 256, sizes, H100, requests=256)
    assert found.figure == pytest.approx(256 * 3e12 / (sizes.dense + 512 * sizes.state))


def two_steps(**uses):
    return Activity(
        2, {lane: 2 * uses.get(lane, 0) for lane in ("resident", "fetch", "cpu", "stream")}, {}, {}
    )


@pytest.mark.parametrize(
    ("tokens", "uses", "figure", "set_by"),
    [
        (16, {"resident": 2400, "fetch": 605}, 136, "bus"),
        (16, {"resident": 2400, "fetch": 205, "cpu": 400}, 420, "bus and CPU"),
        (1, {"resident": 368, "fetch": 6, "cpu": 10}, 501, "GPU memory"),
        (1, {"resident": 384}, 493, "GPU memory"),
        (8192, {"resident": 3100, "stream": 3030}, 13_900, "bus"),
    ],
)
def test_the_limit_is_set_by_the_slowest_path(tokens, uses, figure, set_by):
    found = limit(two_steps(**uses), 2 * tokens, QWEN3, H100)
    assert (found.figure, found.set_by) == (pytest.approx(figure, rel=0.003), set_by)


def test_without_a_gpu_every_weight_comes_from_host_memory():
    found = limit(two_steps(resident=3, cpu=1), 2, WeightSizes(100, 1000, 600), ProbedRates(cpu=5000))
    assert (found.figure, found.set_by) == (5, "host memory")


@pytest.mark.parametrize("rates", [ProbedRates(), ProbedRates(bus=1e9, device_memory=1e12)])
def test_no_limit_is_made_up_for_a_rate_that_was_not_measured(rates):
    assert limit(two_steps(cpu=1), 2, QWEN3, rates) is None


def test_the_joint_rate_is_shown_against_the_reference_hosts():
    text = describe_rates(ProbedRates(bus=48e9, bus_beside_cpu=45e9, cpu_beside_bus=90e9))
    assert "at once 135.0" in text
    assert "0.90 of" in text
