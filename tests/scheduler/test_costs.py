from dataclasses import replace

import pytest

from rimuru.quant.codecs.integer import Int4
from rimuru.quant.formats import PLAIN
from rimuru.scheduler.policy.costs import CostModel, LayerTraffic, ModelSizes, Rates

# An expert takes a second on the bus and half that on the CPU, so that all else is negligible.
SIZES = ModelSizes(
    ranks=1,
    layers=10,
    hidden_size=1,
    dense_bytes=0,
    dense_weights=0,
    head_weights=0,
    kv_token_bytes=0,
    attention_width=0,
    state_bytes=0,
    recurrent_bytes=0,
    expert_layers=10,
    shared_expert=False,
    top_k=8,
    expert_bytes=1000,
    expert_weights=500,
    slot_bytes=1000,
    expert_speeds=PLAIN.speeds,
)
RATES = Rates(gpu_read=1e12, gpu_flops=1e15, bus=1000, cpu_read=2000, cpu_flops=1e15, host_read=1e9)


def decode(missed, tokens_each=1.0, sizes=SIZES, **rates):
    costs = CostModel(sizes, replace(RATES, **rates))
    return costs.decode_seconds(1000, 100, LayerTraffic(200, missed, tokens_each))


@pytest.mark.parametrize("missed", [0.1, 3, 150])
def test_without_the_cpu_lane_misses_cost_their_bytes_on_the_bus(missed):
    assert decode(missed, cpu_read=0) == pytest.approx(10 * missed, rel=0.06)


def test_bus_and_cpu_add_up_as_far_as_ram_allows():
    assert decode(150) == pytest.approx(1500 / 3, rel=0.03)
    assert decode(150, host_read=1500) == pytest.approx(1500 / 1.5, rel=0.03)


def test_a_lone_miss_takes_the_faster_lane_alone():
    assert decode(0.01) == pytest.approx(0.1 / 2, rel=0.06)
    assert decode(0.01, cpu_read=1) == pytest.approx(decode(0.01, cpu_read=0))


def test_the_cpu_slows_with_tokens_where_it_decodes_or_lacks_arithmetic():
    int4 = replace(SIZES, expert_speeds=Int4.speeds)
    assert decode(150, 7) == pytest.approx(decode(150, 1), rel=0.001)
    assert decode(150, 7, int4) > 1.15 * decode(150, 1, int4)
    assert decode(150, 7, cpu_flops=4000) == pytest.approx(1500 / 2, rel=0.04)


def test_decoding_reads_every_requests_context_and_state():
    sizes = replace(SIZES, kv_token_bytes=10**7, state_bytes=10**9)
    assert decode(0, sizes=sizes) == pytest.approx(2, rel=0.001)


def test_streaming_hides_compute_or_copies_behind_the_other():
    def seconds(missed, before):
        costs = CostModel(replace(SIZES, attention_width=10**9), RATES)
        return costs.prompt_seconds(1000, 1000 * (before + 500), LayerTraffic(200, missed), streamed=True)

    compute = seconds(0, 10**4)
    assert compute == pytest.approx(105, rel=0.001)
    assert seconds(100, 10**4) == pytest.approx(1000 + compute / 10, rel=0.001)
    assert seconds(1, 10**4) == pytest.approx(compute + 1, rel=0.001)
