"""MiniMax-M2 against transformers. On a machine with a GPU these run on it, with graphs on."""

import pytest

from rimuru.utils.units import GIB, MIB
from tests.engine.test_exactness import PROMPTS, REPLIES, TOLERANCE, check
from tests.support.checkpoints import save_tiny
from tests.support.engines import (
    full_logprobs,
    harsh_engine,
    oracle_errors,
    random_prompts,
    run,
    through_preemption_and_a_prefix_hit,
)
from tests.support.lanes import LANES, needs_native


@pytest.mark.parametrize("lane", ["fetch", "stream", pytest.param("cpu", marks=needs_native)])
def test_every_lane(tiny, even_split, lane):
    assert check(tiny, "minimax_m2", 2000, PROMPTS[1:], REPLIES[1:], **LANES[lane]).expert_uses[lane] > 0


def test_preempted_requests(tiny):
    prompts, replies = random_prompts([20] * 3), [full_logprobs(40)] * 3
    assert check(tiny, "minimax_m2", 60, prompts, replies, kv_offloading_size=0.01).preemptions > 0


def test_a_prefix_hit_after_chunks_of_three_tokens(tiny):
    (folder, oracle), (prefix, *endings) = tiny("minimax_m2"), random_prompts([36, 2, 5])
    prompts = [prefix + ending for ending in endings]
    with harsh_engine(folder, pool_memory=8 * MIB, max_num_batched_tokens=3) as engine:
        replies = [run(engine, [prompt], full_logprobs(2))[0] for prompt in prompts]
    assert replies[1][0].cached_tokens > 0
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "worst", "median"), [("float32", 2e-3, 1e-3), ("bfloat16", 1.0, 0.3)])
def test_real_widths(tmp_path, dtype, worst, median):
    """With all of four experts chosen, no rounding can change the choice."""
    widths = {"hidden_size": 3072, "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128}
    widths |= {"rotary_dim": 64, "intermediate_size": 1536, "num_local_experts": 4, "num_experts_per_tok": 4}
    oracle = save_tiny("minimax_m2", tmp_path, dtype="bfloat16", num_hidden_layers=2, **widths).cuda()
    settings = {"pool_memory": GIB, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    with harsh_engine(tmp_path, dtype=dtype, memory_policy="resident", **settings) as engine:
        prompts, replies = through_preemption_and_a_prefix_hit(engine, 300)
    errors = oracle_errors(oracle, prompts, replies)
    print(f"{dtype}: errors of log-probabilities up to {errors.max():.1e}, median {errors.median():.1e}")
    assert errors.max() < worst and errors.median() < median
