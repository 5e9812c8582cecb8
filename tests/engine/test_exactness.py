"""Every family against transformers. On a machine with a GPU these run on it, with graphs on."""

import copy
from functools import partial

import pytest
import torch
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine import builder
from rimuru.engine.engine import Engine
from rimuru.engine.runner import recurrent_metadata
from rimuru.engine.runner.inputs import Shape
from rimuru.errors import StartupError
from rimuru.experts import runtime
from rimuru.kernels import native
from rimuru.kernels.backend import load_kernels
from tests.support.checkpoints import ALL_HYBRIDS, FAMILIES, HYBRIDS, save_tiny
from tests.support.engines import (
    full_logprobs,
    harsh_engine,
    logprob_table,
    oracle_errors,
    pool_memory,
    random_prompts,
    run,
)
from tests.support.lanes import LANES, needs_native

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS = random_prompts([1, 17, 70, 5, 33])
REPLIES = [full_logprobs(count) for count in (30, 9, 12, 25, 1)]

POLICIES = {
    "auto": {},
    "limited": {"expert_offload_limit": 10},
    "threshold": {"memory_policy": "threshold"},
    "fixed": {"memory_policy": "fixed", "resident_experts": 13},
}
KV_TOKENS = {"tight": 90, "roomy": 2000}
# In files of their own, which try each lane once.
SAMPLED = ("gemma4", "minimax_m2", "nemotron_h", "glm4_moe_lite", "deepseek_v3")


def check(tiny, family, kv_tokens, prompts=PROMPTS, replies=REPLIES, states=3, **settings):
    folder, oracle = tiny(family)
    settings = {"max_num_batched_tokens": 32} | settings
    size = pool_memory(folder, kv_tokens, states=states, **settings)
    with harsh_engine(folder, pool_memory=size, **settings) as engine:
        events = run(engine, prompts, replies)
        stats = engine.stats()
    assert [len(reply) for reply in events] == [params.max_tokens for params in replies]
    assert oracle_errors(oracle, prompts, events).max() < TOLERANCE
    assert [stats.pool_bytes[kind] for kind in ("kv", "ssm", "conv")] == [0, 0, 0]
    return stats


@pytest.mark.sampled(48)
@pytest.mark.parametrize("size", KV_TOKENS)
@pytest.mark.parametrize("lane", ["fetch", "stream", pytest.param("cpu", marks=needs_native)])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in (*ALL_HYBRIDS, *SAMPLED)])
def test_offloading(tiny, even_split, family, policy, lane, size):
    stats = check(tiny, family, KV_TOKENS[size], **POLICIES[policy], **LANES[lane])
    if lane != "stream" or (policy == "auto" and size == "roomy"):  # elsewhere two buffers may never fit
        assert stats.expert_uses[lane] > 0


@pytest.mark.parametrize(
    ("policy", "lane", "size"),
    [
        ("auto", "stream", "roomy"),
        ("limited", "fetch", "tight"),
        ("threshold", "fetch", "roomy"),
        pytest.param("fixed", "cpu", "tight", marks=needs_native),
    ],
)
@pytest.mark.parametrize("family", HYBRIDS)
def test_offloading_hybrids(tiny, even_split, family, policy, lane, size):
    assert check(tiny, family, KV_TOKENS[size], **POLICIES[policy], **LANES[lane]).expert_uses[lane] > 0


def test_each_of_granites_mamba_groups_has_its_own_norm(tiny):
    """transformers 5.17 norms them together, so the oracle takes Zamba2's norm, as later versions do."""
    folder, oracle = tiny("granitemoehybrid", mamba_n_groups=2)
    oracle = copy.deepcopy(oracle)
    for mamba in (layer.mamba for layer in oracle.model.layers if layer.mamba):
        gains = mamba.norm.weight
        mamba.norm = Zamba2RMSNormGated(len(gains), len(gains) // 2, mamba.norm.variance_epsilon)
        mamba.norm.weight = gains
    check(lambda _: (folder, oracle), "granitemoehybrid", KV_TOKENS["roomy"])


@pytest.mark.parametrize("tokens", [1, 2, 3, 67, 256])
@pytest.mark.parametrize("family", ALL_HYBRIDS)
def test_hybrids_in_chunks_of_any_size(tiny, family, tokens):
    """Known fault 22: on dirty state pages, first chunks of one token and ones shorter than the conv."""
    prompts = random_prompts([1, 135 if tokens > 3 else 14, 6])
    check(tiny, family, 400, prompts, [full_logprobs(4)] * 3, max_num_batched_tokens=tokens)


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_prompts_taken_in_rounds(tiny, monkeypatch, family):
    monkeypatch.setattr(recurrent_metadata, "ROUND_TOKENS", 11)
    check(tiny, family, 400, max_num_batched_tokens=100)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp", "granitemoehybrid"])
def test_padding_rows_touch_no_state(tiny, family):
    with harsh_engine(tiny(family)[0], pool_memory=pool_memory(tiny(family)[0], 100)) as engine:
        runner = engine._runner
        before = runner.cache.pool.bytes.clone()
        runner.dummy_run(Shape.decode(4), [])
        assert torch.equal(runner.cache.pool.bytes, before)


@pytest.mark.parametrize("family", ALL_HYBRIDS)
def test_the_least_pool_serves_a_hybrid_and_a_smaller_one_is_refused(tiny, family):
    folder, _ = tiny(family)
    check(tiny, family, 1, random_prompts([2, 1]), [full_logprobs(2)] * 2, states=1)
    with pytest.raises(StartupError, match="one request's state"):
        Engine(Checkpoint(str(folder)), EngineConfig(pool_memory=pool_memory(folder, 1, states=1) - 1))


@pytest.mark.parametrize("truncate", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_yarn_from_the_original_length_to_the_models_limit(tmp_path, family, truncate):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": truncate}
    settings = {"rope_parameters": yarn | {"rope_theta": 100.0}, "max_position_embeddings": 256}
    model = tmp_path, save_tiny(family, tmp_path, **settings)
    check(lambda _: model, family, 300, random_prompts([60, 253]), [full_logprobs(9), full_logprobs(3)])


@pytest.mark.parametrize("size", KV_TOKENS)
@pytest.mark.parametrize("family", FAMILIES)
def test_resident(tiny, family, size):
    stats = check(tiny, family, KV_TOKENS[size], memory_policy="resident")
    assert stats.expert_uses["resident"] == sum(stats.expert_uses.values()) > 0


@pytest.mark.sampled
@pytest.mark.parametrize("tier", [0, 0.01])
@pytest.mark.parametrize("family", ["qwen3_moe", *HYBRIDS])
def test_preempted_requests(tiny, family, tier):
    prompts, replies = random_prompts([20] * 3), [full_logprobs(130)] * 3
    states = 1 if family == "granitemoehybrid" else 2  # its huge pages hold several states each
    stats = check(tiny, family, 150, prompts, replies, states=states, kv_offloading_size=tier)
    assert stats.preemptions > 0


@pytest.mark.parametrize("lane", ["fetch", "stream"])
def test_layers_taken_in_slices(tiny, monkeypatch, lane):
    monkeypatch.setattr(runtime, "SLICE_TOKENS", 16)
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
        table = engine._runner.cache.table
        table[[8, 9]] = table[[9, 8]]
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() > 100 * TOLERANCE


@pytest.mark.sampled(3)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the Triton kernels")
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "glm4_moe", "qwen3_next", "granitemoehybrid"])
def test_triton_kernels_in_the_interpreter(tiny, monkeypatch, family):
    pytest.importorskip("triton")
    monkeypatch.setattr(builder, "_choose_kernels", lambda *_: load_kernels("gpu"))
    if family in HYBRIDS:  # the interpreter takes its time over every head
        heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 8}
        if family == "granitemoehybrid":
            heads = {"mamba_n_heads": 2, "mamba_expand": 1}
        tiny = partial(tiny, num_hidden_layers=2, **heads)
    check(tiny, family, 60, random_prompts([5, 2]), [full_logprobs(3), full_logprobs(2)], max_num_seqs=2)


def test_without_the_native_kernel(tiny, monkeypatch, caplog):
    monkeypatch.setattr(native, "unavailable_reason", lambda: "no compiler was found")
    stats = check(tiny, "mixtral", 200, cpu_threads=None)
    assert stats.expert_uses["cpu"] == 0
    assert "no compiler was found" in caplog.text
