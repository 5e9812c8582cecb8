"""Faults that other engines shipped in their state and memory, each with the input that showed it."""

import re
import resource
from collections import defaultdict
from contextlib import closing
from functools import partial

import pytest
import torch

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.errors import StartupError
from rimuru.kernels.pinned import HostBuffer
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.utils.units import GIB, KIB, MIB
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.graphs import PaddedPasses

TOLERANCE = 1e-3  # on any log-probability, in float32
HYBRID = "qwen3_5_moe"


def record_plans(engine):
    plans, rearrange = [], engine._runner.rearrange
    engine._runner.rearrange = lambda plan: rearrange(plans.append(plan) or plan)
    return plans


def assert_exact(oracle, prompts, replies):
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE


def test_each_of_n_choices_has_its_own_recurrent_state(tiny):
    """Known fault 6. The prompt is long enough for later choices to start from the first one's snapshot."""
    (folder, oracle), prompts = tiny(HYBRID), random_prompts([530]) * 3
    choices = [full_logprobs(16, temperature=1, seed=seed) for seed in range(3)]
    with harsh_engine(folder, pool_memory=pool_memory(folder, 1800, states=5)) as engine:
        replies = run(engine, prompts, choices)
    assert len({tuple(event.token for event in events) for events in replies}) == 3
    assert replies[2][0].cached_tokens >= 512
    assert_exact(oracle, prompts, replies)


@pytest.mark.parametrize("steps", [0, 2, 8], ids=["queued", "prefill", "decode"])
def test_an_aborted_request_is_gone_after_the_next_step(tiny, steps):
    """Known fault 14."""
    folder, events = tiny(HYBRID)[0], []
    with harsh_engine(folder, pool_memory=pool_memory(folder, 300), max_num_batched_tokens=16) as engine:
        engine.add("0", *random_prompts([70]), full_logprobs(5000))
        for _ in range(steps):
            engine.step(events.extend)
        emitted = len(events)
        assert (emitted > 0, engine.stats().pool_bytes["ssm"] > 0) == (steps == 8, steps > 0)
        engine.abort("0")
        engine.step(events.extend)
        stats = engine.stats()
    assert (len(events), stats.running, stats.waiting) == (emitted, 0, 0)
    assert [stats.pool_bytes[kind] for kind in ("kv", "ssm", "conv")] == [0, 0, 0]


def test_a_page_that_held_an_expert_and_then_a_state_serves_as_kv(tiny):
    """Known fault 21. Each prompt ends one token into a page, whose other bytes are NaN."""
    folder, oracle = tiny(HYBRID)
    settings = {"enable_prefix_caching": False, "pool_memory": pool_memory(folder, 200)}
    with harsh_engine(folder, **settings) as engine:
        geometry, plans = engine._runner.cache.pool.geometry, record_plans(engine)
        huge = geometry.huge_bytes // PAGE_UNIT
        uses = defaultdict(
            list, {slot.address // huge: ["expert"] for slot in engine._scheduler.initial_slots}
        )
        for pages in ([1] * 6, [19], [1] * 6, [19]):
            prompts = random_prompts([count * geometry.kv_tokens + 1 for count in pages])
            assert_exact(oracle, prompts, run(engine, prompts, full_logprobs(8)))
    for span in (span for plan in plans for span in plan.spans):
        for kind, pages in (("ssm", span.state[: len(span.state) // 2]), ("kv", span.pages)):
            for page in pages:
                uses[page // huge].append(kind)
    assert any(re.search("expert.*ssm.*kv", " ".join(kinds)) for kinds in uses.values())


@pytest.mark.parametrize("family", ["qwen3_moe", HYBRID])
def test_the_row_of_a_finished_request_is_padding_while_an_expert_has_its_pages(tiny, family):
    """Known fault 23."""
    (folder, oracle), prompts = tiny(family), random_prompts([3, 5, 7, 150])
    settings = {"enable_prefix_caching": False, "enforce_eager": True, "expert_loading": "demand"}
    with harsh_engine(folder, False, pool_memory=pool_memory(folder, 400, states=4), **settings) as engine:
        runner, plans = engine._runner, record_plans(engine)
        for lanes in (runner._resident, runner._demand):
            runner._captured[lanes] = {}
            runner._graphs[lanes] = PaddedPasses(partial(runner._capture_forward, lanes), [*range(4, 33, 4)])
        replies = run(engine, prompts, [full_logprobs(count) for count in (20, 19, 18, 4)])
        huge = runner.cache.pool.geometry.huge_bytes // PAGE_UNIT
    assert_exact(oracle, prompts, replies)
    last = max(index for index, plan in enumerate(plans) if len(plan.spans) == 4)
    left = {page // huge for span in plans[last].spans if span.request_id == "3" for page in span.pages}
    granted = {s.address // huge for plan in plans[last:] if len(plan.spans) == 3 for s in plan.granted}
    assert left & granted


@pytest.mark.gpu
def test_under_a_low_locked_memory_limit_pinning_works_or_names_the_limit():
    """Known fault 29. Whether the limit binds CUDA depends on the driver and on the user."""
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 * KIB, hard))
    try:
        with closing(HostBuffer(64 * MIB)) as buffer:
            buffer.pin()
            assert buffer.bytes.is_pinned()
    except StartupError as error:
        assert "ulimit -l" in str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))
    assert torch.ones(3, device="cuda").sum() == 3


def test_a_large_chunk_copies_each_missing_expert_once_and_is_the_default(tiny):
    """Known fault 33: half the experts are resident, and a long prompt comes in small chunks or in one."""
    folder, experts = tiny(num_experts=32, num_hidden_layers=4)[0], 4 * 32
    fixed = {"memory_policy": "fixed", "resident_experts": experts // 2}
    copied = {}
    for chunk in (256, 4096):
        size = pool_memory(folder, 4200, **fixed)
        with harsh_engine(folder, False, pool_memory=size, max_num_batched_tokens=chunk, **fixed) as engine:
            run(engine, random_prompts([4090]), full_logprobs(1))
            uses = engine.stats().expert_uses
        copied[chunk] = uses["fetch"] + uses["stream"]
    assert 0 < copied[4096] <= experts < copied[256] / 4
    needs = budget.assess(Checkpoint(str(folder)).spec(), EngineConfig(), on_gpu=True)
    assert budget.pass_tokens(needs, EngineConfig(), 8 * GIB) >= 4096


@pytest.mark.parametrize("family", ["qwen3_moe", HYBRID])
def test_fused_experts_give_the_same_logits(tiny, family):
    """Known fault 37. Every other test of logits has one matrix an expert."""
    (folder, oracle), prompts = tiny(family, fused=True), random_prompts([17])
    with harsh_engine(folder, pool_memory=pool_memory(folder, 100)) as engine:
        assert_exact(oracle, prompts, run(engine, prompts, full_logprobs(4)))
