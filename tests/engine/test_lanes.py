"""How much each lane moves. What they compute is the subject of test_exactness."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from rimuru.engine.runner.inputs import Shape
from rimuru.experts import runtime
from rimuru.experts.lanes.demand import DemandRuntime
from rimuru.layers.mlp import GatedMLP
from rimuru.scheduler.policy.governor import Governor
from tests.support.engines import full_logprobs, harsh_engine, pool_memory, random_prompts, run

EXPERTS = 3 * 32


@pytest.fixture(autouse=True)
def long_prompts_stream(monkeypatch):
    """The cost model would fetch a tiny model's few missing experts."""
    monkeypatch.setattr(
        Governor, "streams", lambda self, decoding, prompt_tokens, slots: prompt_tokens > 1000
    )


@pytest.fixture
def folder(tiny):
    return tiny(num_experts=32)[0]


def offloading(folder, resident, **settings):
    fixed = {"memory_policy": "fixed", "resident_experts": resident}
    return harsh_engine(
        folder, restless=False, pool_memory=pool_memory(folder, 4200, **fixed), **fixed, **settings
    )


def test_one_token_fetches_only_the_experts_that_it_routes_to(folder):
    with offloading(folder, EXPERTS // 2) as engine:
        run(engine, [[5]], full_logprobs(1))
        uses = engine.stats().expert_uses
    assert uses["resident"] + uses["fetch"] == sum(uses.values()) == 3 * 2


@pytest.mark.parametrize("family", ["qwen2_moe", "gemma4"])
def test_a_shared_mlp_is_queued_before_the_wait_for_misses(tiny, family):
    calls = mock.Mock()
    with offloading(tiny(family)[0], 13, enforce_eager=True) as engine, ExitStack() as patches:
        for owner, name in ((DemandRuntime, "serve"), (GatedMLP, "__call__"), (DemandRuntime, "join")):
            spy = mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            calls.attach_mock(patches.enter_context(spy), name.strip("_"))
        run(engine, [[5]], full_logprobs(1))
    assert [call[0] for call in calls.mock_calls[:3]] == ["serve", "call", "join"]


@pytest.mark.parametrize("slice_tokens", [runtime.SLICE_TOKENS, 1000])
def test_a_long_prompt_is_streamed_in_one_pass_through_borrowed_buffers(folder, monkeypatch, slice_tokens):
    monkeypatch.setattr(runtime, "SLICE_TOKENS", slice_tokens)
    staging = []
    with offloading(folder, 80, max_num_batched_tokens=4096) as engine:
        run(
            engine,
            random_prompts([4000]),
            full_logprobs(1),
            lambda: staging.append(engine.stats().pool_bytes["staging"]),
        )
        stats, page = engine.stats(), engine._runner.cache.layout.class_bytes[0]
    assert stats.steps == 1
    assert stats.expert_uses["fetch"] == 0
    assert 0 < stats.expert_uses["stream"] <= EXPERTS - 80 + max(staging) // page
    assert max(staging) > 0 == staging[-1]


def test_without_room_for_two_buffers_a_long_prompt_is_fetched(folder):
    with offloading(folder, 33, max_num_batched_tokens=4096) as engine:
        run(engine, random_prompts([4000]), full_logprobs(1))
        uses = engine.stats().expert_uses
    assert uses["stream"] == 0 < uses["fetch"]


def test_a_prompt_scores_no_more_than_one_streams_history(folder):
    with offloading(folder, 80) as engine:
        run(engine, random_prompts([3000]), full_logprobs(1))
        per_choice = float(engine._runner.cache.scores[:EXPERTS].sum()) / (3 * 2)
    assert per_choice == pytest.approx(1 / (1 - 0.5 ** (1 / 16)), rel=0.01)


def test_padding_rows_write_nothing_and_use_no_expert(folder, monkeypatch):
    with offloading(folder, 40) as engine:
        runner = engine._runner
        run(engine, random_prompts([9, 9, 9, 9]), full_logprobs(6))  # leaves real rows in the input buffer
        tables, pool = runner.cache.classes[0].tables, runner.cache.pool
        monkeypatch.setattr(runner.cache, "age", lambda: None)
        watched = (pool.bytes, tables.table[:EXPERTS], tables.scores, runner._context.counters[:4])
        before = [tensor.clone() for tensor in watched]
        runner.dummy_run(Shape.decode(4), [])
        assert all(map(torch.equal, before, watched))
