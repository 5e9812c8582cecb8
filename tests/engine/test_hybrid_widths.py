"""Hybrids against transformers over long prompts: tiny, and on a GPU at real widths with graphs on.

Every token uses all of the few experts, so that rounding cannot flip a routing choice.
"""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from rimuru.sampling import SamplingParams
from rimuru.utils.units import GIB, MIB
from tests.support.checkpoints import save_tiny
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run

QWEN3_5_35B = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
FLASH_NEXT = {
    **QWEN3_5_35B,
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 512,  # a quarter of its own, so that these prompts go beyond it
    "ple_embed_dim": 2560,
    "heads_per_ngram": 8,
}
GRANITE_4_TINY = {
    "hidden_size": 1536,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "mamba_n_heads": 48,
    "mamba_n_groups": 1,
    "mamba_d_state": 128,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
}
# Family, widths and type. Prompts run on fla's kernels in bfloat16, and token by token in float32.
TINY = [pytest.param(("qwen3_next", {}, "float32"), id="tiny")]
REAL = [
    pytest.param((family, widths, dtype), id=f"{family}-{dtype}", marks=pytest.mark.gpu)
    for dtype in ("bfloat16", "float32")
    for family, widths in (
        ("qwen3_5_moe", QWEN3_5_35B),
        ("qwen4_exp", FLASH_NEXT),
        ("granitemoehybrid", GRANITE_4_TINY),
    )
]
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.4}  # on any log-probability
SETTINGS = {"max_num_batched_tokens": 512, "max_num_seqs": 4, "max_model_len": 4096}


class Model:
    def __init__(self, folder, family, widths, dtype):
        self.folder, self.tolerance, self.is_tiny = folder, TOLERANCES[dtype], not widths
        self.oracle = save_tiny(family, folder, dtype=dtype, num_experts_per_tok=8, **widths)
        self.oracle.to("cuda" if torch.cuda.is_available() else "cpu")

    @contextmanager
    def engine(self, **settings):
        """Also yields the plans that it runs."""
        with harsh_engine(self.folder, **SETTINGS | settings) as engine:
            plans, rearrange = [], engine._runner.rearrange
            with mock.patch.object(engine._runner, "rearrange", lambda p: rearrange(plans.append(p) or p)):
                yield engine, plans

    def check(self, engine, prompts, reply_tokens):
        """Returns the replies' tokens."""
        replies = run(engine, prompts, full_logprobs(reply_tokens))
        with torch.backends.cudnn.flags(enabled=False):  # it would convolve with 10 bits of precision
            errors = oracle_errors(self.oracle, prompts, replies)
        print(f"errors of log-probabilities: median {errors.median():.2g}, most {errors.max():.2g}")
        assert errors.max() < self.tolerance
        return [[event.token for event in events] for events in replies]


@pytest.fixture(scope="module", params=TINY + REAL)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("hybrid"), *request.param)


def first_position(plans):
    return next(span.start for plan in plans for span in plan.spans)


def test_chunks_and_mixed_batches(model):
    far = pool_memory(model.folder, 3000, states=6) if model.is_tiny else 16 * GIB
    with model.engine(pool_memory=far) as (engine, plans):
        model.check(engine, random_prompts([1, 17, 1100, 2, 300, 513]), 12)
    sizes = [[len(span.tokens) for span in plan.spans] for plan in plans if plan.spans]
    assert any(min(step) == 1 and max(step) > 256 for step in sizes)
    assert [1, 1, 1] in sizes  # which a graph pads to four


@pytest.mark.parametrize("tier", [0, 0.25])
def test_preemption(model, tier):
    size = pool_memory(model.folder, 3000, states=6)
    with model.engine(pool_memory=size, kv_offloading_size=tier) as (engine, _):
        # At real widths one huge page holds thousands of tokens, so the pool itself is hard to fill.
        page_tokens = engine._runner.cache.pool.geometry.kv_tokens
        engine._scheduler._running.max_step_pages = 2 * -(-600 // page_tokens) + 2
        model.check(engine, random_prompts([600, 600]), 4 * page_tokens)
        assert engine.stats().preemptions > 0


def test_prefix_hits_from_the_pool_and_from_the_host_tier(model):
    history, question, other, *flood = random_prompts([900, 300, 5, *[1200] * 100])
    size = pool_memory(model.folder, 3000, slots=32, states=4)
    with model.engine(pool_memory=size, kv_offloading_size=4 * size / GIB, restless=False) as (engine, plans):
        (reply,) = model.check(engine, [history], 5)
        for prompt in (history[:-3] + question, history + reply + other):
            plans.clear()
            model.check(engine, [prompt], 5)
            assert first_position(plans) > 800
            assert not any(plan.restores for plan in plans)

        (first_page,) = engine._scheduler._prefixes.root().children.values()  # the last to be evicted
        while first_page.pool:
            run(engine, [flood.pop()], SamplingParams(max_tokens=1))
        plans.clear()
        model.check(engine, [history[:-3] + other], 5)
        assert first_position(plans) > 800
        assert {kind for plan in plans for kind in plan.restores} == {"kv", "ssm", "conv"}


@pytest.mark.parametrize("model", REAL[:3], indirect=True)
def test_nothing_is_compiled_or_allocated_once_ready(model, monkeypatch):
    from triton import knobs

    settings = {"max_num_batched_tokens": 8192, "max_num_seqs": 64, "kv_offloading_size": 0.25}
    with model.engine(pool_memory=GIB, **settings) as (engine, plans):
        compiled, reserved = [], torch.cuda.memory_reserved()
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        prompts = random_prompts([4000, 4000, 1, 16, 700, 257] + [65] * 40)
        params = SamplingParams(top_p=0.9, logprobs=5, max_tokens=20, ignore_eos=True)
        for _ in range(2):
            for index, prompt in enumerate(prompts):
                engine.add(str(index), prompt, params)
            while engine.step(lambda events: None):
                pass
        assert compiled == []
        assert torch.cuda.memory_reserved() - reserved <= 32 * MIB
    assert any(span.snapshots for plan in plans for span in plan.spans)
