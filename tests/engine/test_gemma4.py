"""Gemma 4 against transformers. On a machine with a GPU these run on it, with graphs on."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.standin import specs
from rimuru.engine.runner import recurrent_metadata
from rimuru.utils.units import GIB, MIB
from tests.engine.test_exactness import check
from tests.support.checkpoints import save_tiny
from tests.support.engines import (
    full_logprobs,
    harsh_engine,
    oracle_errors,
    random_prompts,
    run,
)
from tests.support.lanes import LANES, needs_native

# The window is 37 tokens, in pages of 16. These pass the end of each page, in a prompt and in a reply.
PROMPTS = random_prompts([1, 15, 90, 30])
REPLIES = [full_logprobs(count) for count in (20, 4, 5, 12)]


@pytest.mark.parametrize("lane", ["fetch", "stream", pytest.param("cpu", marks=needs_native)])
def test_every_lane(tiny, even_split, monkeypatch, lane):
    monkeypatch.setattr(recurrent_metadata, "ROUND_TOKENS", 45)
    settings = LANES[lane] | {"max_num_batched_tokens": 64 if lane == "stream" else 24}
    assert check(tiny, "gemma4", 2000, PROMPTS, REPLIES, **settings).expert_uses[lane] > 0


@pytest.mark.parametrize("tier", [0, 0.01])
def test_requests_whose_windows_outgrow_the_pool_are_preempted(tiny, tier):
    prompts, replies = random_prompts([10] * 4), [full_logprobs(34)] * 4
    stats = check(tiny, "gemma4", 1, prompts, replies, states=1, kv_offloading_size=tier)
    assert stats.preemptions > 0


def test_a_window_holds_only_the_pages_that_it_has_filled(tiny):
    held = []
    with harsh_engine(tiny("gemma4")[0], pool_memory=8 * MIB) as engine:
        pages = engine._scheduler._allocator.held("ssm")
        run(engine, [[5] * 12], full_logprobs(45), lambda: held.append(len(pages)))
    assert held[:44] == [1] * 5 + [2] * 16 + [3] * 23


def test_a_dense_model_with_a_projection_for_values(tiny):
    model = tiny("gemma4", enable_moe_block=False, attention_k_eq_v=False, attention_bias=True)
    with harsh_engine(model[0], pool_memory=8 * MIB) as engine:
        assert oracle_errors(model[1], PROMPTS[2:], run(engine, PROMPTS[2:], REPLIES[2:])).max() < 1e-3


def test_towers_are_left_out_and_a_turn_ends_at_a_call(tmp_path):
    save_tiny("gemma4", tmp_path)
    towers = ("vision_tower.std_bias", "embed_vision.embedding_projection.weight")
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {f"model.{name}": torch.ones(2) for name in towers}, tmp_path / "model.safetensors")
    added = {"1": {"content": "<eos>"}, "50": {"content": "<|tool_response>"}, "106": {"content": "<turn|>"}}
    settings = {"eos_token": "<eos>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    checkpoint = Checkpoint(str(tmp_path))
    checkpoint.open().close()
    assert checkpoint.end_tokens() >= {1, 50, 106}


@pytest.fixture(scope="module")
def real_widths(tmp_path_factory):
    """One layer of each kind. With all of eight experts chosen, no rounding can change the choice."""
    widths = specs.CONFIGS["gemma-4-26b-a4b"] | {"head_dim": 256, "global_head_dim": 512, "num_experts": 8}
    widths |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    widths |= {"max_position_embeddings": 4096, "tie_word_embeddings": True}
    del widths["model_type"]
    folder = tmp_path_factory.mktemp("real-widths")
    return folder, save_tiny("gemma4", folder, dtype="bfloat16", **widths).cuda()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "worst", "median"), [("float32", 1e-3, 1e-4), ("bfloat16", 0.3, 0.15)])
def test_real_widths(real_widths, dtype, worst, median):
    folder, oracle = real_widths
    prompts, params = random_prompts([1, 1015, 1400, 5]), [full_logprobs(count) for count in (20, 20, 9, 14)]
    settings = {"pool_memory": 2 * GIB, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with harsh_engine(folder, dtype=dtype, memory_policy="resident", **settings) as engine:
        replies = run(engine, prompts, params)
        prompts.append(prompts[2][:1390] + [3] * 5)
        replies += run(engine, prompts[-1:], full_logprobs(4))
    errors = oracle_errors(oracle, prompts, replies)
    print(f"{dtype}: errors of log-probabilities up to {errors.max():.1e}, median {errors.median():.1e}")
    assert replies[-1][0].cached_tokens > 1024
    assert errors.max() < worst and errors.median() < median


@pytest.mark.gpu
@pytest.mark.parametrize("tier", [0, 0.25])
def test_preemption_at_real_widths_beyond_the_window(real_widths, tier):
    (folder, oracle), prompts = real_widths, random_prompts([1100, 1100])
    settings = {"pool_memory": GIB, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with harsh_engine(folder, dtype="bfloat16", kv_offloading_size=tier, **settings) as engine:
        page_tokens = engine._runner.cache.pool.geometry.kv_tokens
        engine._scheduler._running.max_step_pages = 2 * -(-1100 // page_tokens) + 2
        replies = run(engine, prompts, full_logprobs(4 * page_tokens))
        assert engine.stats().preemptions > 0
    assert oracle_errors(oracle, prompts, replies).max() < 0.3
