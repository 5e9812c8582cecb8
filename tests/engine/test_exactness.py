"""Every family against transformers. On a machine with a GPU these run on it, with graphs on."""

import pytest
import torch

from rimuru.engine import startup
from rimuru.experts import lanes
from rimuru.kernels import native
from rimuru.kernels.backend import load_kernels
from tests.support.checkpoints import FAMILIES
from tests.support.engines import (
    full_logprobs,
    harsh_engine,
    logprob_table,
    oracle_errors,
    pool_memory,
    random_prompts,
    run,
)

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS = random_prompts([1, 17, 70, 5, 33])
REPLIES = [full_logprobs(count) for count in (30, 9, 12, 25, 1)]

POLICIES = {
    "auto": {},
    "limited": {"expert_offload_limit": 10},
    "threshold": {"memory_policy": "threshold"},
    "fixed": {"memory_policy": "fixed", "resident_experts": 13},
}
LANES = {
    "fetch": {"expert_loading": "demand"},
    "stream": {"expert_loading": "stream"},
    "cpu": {"expert_loading": "demand", "cpu_threads": 1},
}
KV_TOKENS = {"tight": 90, "roomy": 2000}
needs_native = pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the C++ kernel")


def check(tiny, family, kv_tokens, prompts=PROMPTS, replies=REPLIES, **settings):
    folder, oracle = tiny(family)
    settings = {"max_num_batched_tokens": 32} | settings
    with harsh_engine(folder, pool_memory=pool_memory(folder, kv_tokens, **settings), **settings) as engine:
        events = run(engine, prompts, replies)
        stats = engine.stats()
    assert [len(reply) for reply in events] == [params.max_tokens for params in replies]
    assert oracle_errors(oracle, prompts, events).max() < TOLERANCE
    assert stats.pool_bytes["kv"] == 0
    return stats


@pytest.mark.parametrize("size", KV_TOKENS)
@pytest.mark.parametrize("lane", ["fetch", "stream", pytest.param("cpu", marks=needs_native)])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_offloading(tiny, even_split, family, policy, lane, size):
    stats = check(tiny, family, KV_TOKENS[size], **POLICIES[policy], **LANES[lane])
    if lane != "stream" or (policy == "auto" and size == "roomy"):  # elsewhere two buffers may never fit
        assert stats.expert_uses[lane] > 0


@pytest.mark.parametrize("size", KV_TOKENS)
@pytest.mark.parametrize("family", FAMILIES)
def test_resident(tiny, family, size):
    stats = check(tiny, family, KV_TOKENS[size], memory_policy="resident")
    assert stats.expert_uses["resident"] == sum(stats.expert_uses.values()) > 0


def test_preempted_requests(tiny):
    stats = check(tiny, "qwen3_moe", 100, random_prompts([20] * 4), [full_logprobs(60)] * 4)
    assert stats.preemptions > 0


@pytest.mark.parametrize("lane", ["fetch", "stream"])
def test_layers_taken_in_slices(tiny, monkeypatch, lane):
    monkeypatch.setattr(lanes, "SLICE_TOKENS", 16)
    check(tiny, "qwen2_moe", 2000, max_num_batched_tokens=100, **LANES[lane])


@needs_native
@pytest.mark.parametrize("instruction_set", native.instruction_sets())
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.03), ("bfloat16", 0.25)])
def test_sixteen_bit_types_on_the_cpu_lane(
    tiny, even_split, use_instruction_set, instruction_set, dtype, tolerance
):
    """Rounding flips a near-tied routing choice now and then, so the median is what can be held tight."""
    folder, oracle = tiny("qwen3_moe", dtype=dtype)
    use_instruction_set(instruction_set)
    with harsh_engine(
        folder, pool_memory=pool_memory(folder, 500), max_num_batched_tokens=32, cpu_threads=1
    ) as engine:
        errors = oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES))
        assert engine.stats().expert_uses["cpu"] > 0
    assert errors.median() < tolerance
    assert errors.isfinite().all()


def test_without_the_cpu_lane_results_do_not_depend_on_where_experts_are(tiny):
    folder, _ = tiny("qwen3_moe", dtype="bfloat16")
    tables = []
    for settings in ({"memory_policy": "resident"}, LANES["fetch"], LANES["stream"]):
        size = pool_memory(folder, 2000, **settings)
        with harsh_engine(folder, pool_memory=size, max_num_batched_tokens=32, **settings) as engine:
            tables.append(logprob_table(run(engine, PROMPTS[2:3], REPLIES[0])[0]))
    assert torch.equal(tables[0], tables[1])
    assert torch.equal(tables[0], tables[2])


def test_swapping_two_table_entries_is_noticed(tiny):
    folder, oracle = tiny()
    with harsh_engine(
        folder, restless=False, pool_memory=pool_memory(folder, 2000, 24), max_num_batched_tokens=32
    ) as engine:
        table = engine._runner.cache.tables.table
        table[[8, 9]] = table[[9, 8]]
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() > 100 * TOLERANCE


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the Triton kernels")
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe"])
def test_triton_kernels_in_the_interpreter(tiny, monkeypatch, family):
    pytest.importorskip("triton")
    monkeypatch.setattr(startup.Startup, "_choose_kernels", lambda self: load_kernels("gpu"))
    check(tiny, family, 60, random_prompts([9, 2]), [full_logprobs(3), full_logprobs(2)], max_num_seqs=2)


def test_without_the_native_kernel(tiny, monkeypatch, caplog):
    monkeypatch.setattr(native, "unavailable_reason", lambda: "no compiler was found")
    stats = check(tiny, "mixtral", 200, cpu_threads=None)
    assert stats.expert_uses["cpu"] == 0
    assert "no compiler was found" in caplog.text
