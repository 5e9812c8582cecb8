"""DeepSeek-V4 against transformers. Its tiny window has 6 tokens, and its indexer chooses 3 entries."""

import copy
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.standin import source as standins
from rimuru.checkpoint.standin.specs import CONFIGS, with_quantised_projections
from rimuru.engine import builder
from rimuru.engine.engine import Engine
from rimuru.errors import StartupError
from rimuru.kernels import native
from rimuru.kernels.backend import load_kernels
from rimuru.models.families.deepseek_v4 import DEFAULTS
from rimuru.models.registry import read_spec
from rimuru.sampling import SamplingParams
from tests.support.checkpoints import save_tiny, use_plain_pytorch
from tests.support.deepseek_v4 import FAMILY, as_gguf, save_release
from tests.support.disk import a_third
from tests.support.engines import (
    full_logprobs,
    harsh_config,
    harsh_engine,
    oracle_errors,
    pool_memory,
    random_prompts,
    run,
)
from tests.support.lanes import needs_native

TOLERANCE = 1e-3
PROMPTS = random_prompts([1, 60, 14])


def errors(folder, oracle, prompts=PROMPTS, tokens=5, **settings):
    settings = {"max_num_batched_tokens": 23} | settings
    with harsh_engine(folder, pool_memory=pool_memory(folder, 400, **settings), **settings) as engine:
        return oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(tokens)))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 3, "expert_loading": "demand"},
        {"max_num_batched_tokens": 8, "memory_policy": "resident"},
        {"max_num_batched_tokens": 256, "expert_loading": "stream"},
        {"cpu_threads": 0 if native.unavailable_reason() else 1, "expert_loading": "demand"},
    ],
    ids=["threes", "eights", "whole", "cpu lane"],
)
def test_whole_and_in_chunks(tiny, even_split, settings):
    assert errors(*tiny(FAMILY), **settings).max() < TOLERANCE


def test_other_shapes_under_transformers_own_names(tmp_path):
    rates = {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5}
    shapes = {"hc_mult": 3, "o_groups": 4, "compress_ratios": [128, 4], "num_hidden_layers": 2}
    oracle = save_tiny(FAMILY, tmp_path, fused=True, compress_rates=rates, **shapes)
    assert errors(tmp_path, oracle).max() < TOLERANCE


@pytest.mark.parametrize("experts", ["mxfp4", "fp8", "nvfp4"])
def test_as_released(tmp_path, experts):
    use_plain_pytorch(oracle := save_release(tmp_path, experts, num_hidden_layers=2))
    spec = Checkpoint(str(tmp_path)).spec()
    assert (spec.dense_format.code, spec.expert_formats[0].down.code.lower()) == (
        "fp8",
        experts.removeprefix("mx"),
    )
    assert errors(tmp_path, oracle, PROMPTS[2:], 4).max() < TOLERANCE


@needs_native
def test_the_release_with_ram_for_a_third_of_its_experts(tmp_path):
    oracle = save_release(tmp_path, num_hidden_layers=8, compress_ratios=[4, 128, *[0] * 6])
    use_plain_pytorch(oracle)
    sizes = {"pool_memory": pool_memory(tmp_path, 100), "expert_host_memory": a_third(tmp_path)}
    with harsh_engine(tmp_path, max_num_batched_tokens=32, **sizes) as engine:
        assert (
            oracle_errors(oracle, PROMPTS[2:], run(engine, PROMPTS[2:], full_logprobs(3))).max() < TOLERANCE
        )
        assert engine.stats().disk_read_bytes > 0


def test_an_fp8_cache_rounds_the_entries_and_the_index(tiny):
    def rounded(entries):
        return entries.to(torch.float8_e4m3fn).float()

    (folder, oracle), prompts = tiny(FAMILY), PROMPTS[1:2]
    with harsh_engine(folder, pool_memory=1 << 24, kv_cache_dtype="fp8") as engine:
        replies = run(engine, prompts, full_logprobs(5))
    unrounded, oracle = oracle_errors(oracle, prompts, replies), copy.deepcopy(oracle)
    for name, module in oracle.named_modules():
        if name.endswith("self_attn.compressor"):
            module.register_forward_hook(lambda _, __, out: (rounded(out[0]), out[1]))
        elif name.endswith("indexer.scorer"):
            module.register_forward_pre_hook(lambda _, given: (given[0], rounded(given[1]), given[2]))
    assert oracle_errors(oracle, prompts, replies).median() < unrounded.median() / 10


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "median", "most"), [("bfloat16", 0.15, 1.0), ("float32", 1e-3, 1e-2)])
def test_real_widths_with_graphs(tmp_path, dtype, median, most):
    """The indexer has a quarter of its budget, and experts a quarter of their width. Every token uses all."""
    widths = {
        key: DEFAULTS[key] for key in DEFAULTS if key.startswith(("index_", "o_", "hc_", "q_", "hidden_"))
    }
    widths |= {"head_dim": 512, "qk_rope_head_dim": 64, "num_attention_heads": 64, "sliding_window": 128}
    widths |= {"index_topk": 128, "moe_intermediate_size": 512, "num_experts_per_tok": 8}
    layers = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "compress_rates": None}
    oracle = save_tiny(FAMILY, tmp_path, dtype=dtype, **widths | layers).cuda()
    prompts = random_prompts([1, 17, 1100, 634, 633])
    settings = {"max_num_batched_tokens": 512, "max_num_seqs": 2, "max_model_len": 2048}
    with harsh_engine(tmp_path, pool_memory=2 << 30, kv_offloading_size=0.25, **settings) as engine:
        engine._scheduler._running.max_step_pages = 11  # so only one of the last two can have a sixth page
        replies = run(engine, prompts, full_logprobs(12))
        prompts.append([*prompts[2][:-3], 7])
        replies += run(engine, prompts[-1:], full_logprobs(3))
        assert engine.stats().preemptions > 0 and replies[-1][0].cached_tokens > 1000
    found = oracle_errors(oracle, prompts, replies)
    print(f"errors of log-probabilities: median {found.median():.2g}, most {found.max():.2g}")
    assert found.median() < median and found.max() < most


@pytest.mark.skipif(not find_spec("gguf"), reason="needs the gguf package")
def test_a_gguf_file_with_entries_of_128_tokens(tmp_path):
    oracle = save_tiny(FAMILY, tmp_path, compress_rates=None, num_hidden_layers=3)
    draft = as_gguf(tmp_path, oracle)
    draft.quantise("attn_output_a", "Q8_0")
    for number, layer in enumerate(oracle.model.layers):
        layer.self_attn.o_a_proj.weight.copy_(
            torch.from_numpy(draft.tensors[f"blk.{number}.attn_output_a.weight"])
        )
    path, prompts = draft.write(tmp_path / "m.gguf"), random_prompts([253])
    assert errors(path, oracle, prompts, dtype="float32", max_num_batched_tokens=100).max() < TOLERANCE


def test_a_table_that_lists_a_pruned_expert_is_refused(tmp_path):
    save_tiny(FAMILY, tmp_path, num_hidden_layers=2)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.layers.0.ffn.gate.tid2eid"][5, 1] = 8
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match=r"\(tid2eid\) lists one that is not among the 8"):
        Engine(Checkpoint(str(tmp_path)), harsh_config(pool_memory=1 << 24))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the Triton kernels")
def test_triton_kernels_in_the_interpreter(tiny, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(builder, "_choose_kernels", lambda *_: load_kernels("gpu"))
    monkeypatch.setattr("rimuru.kernels.gpu.compressed_attention._MAX_SPLITS", 1)
    small = {"compress_ratios": (4,), "index_topk": 1, "hidden_size": 32, "moe_intermediate_size": 16}
    model = tiny(FAMILY, num_hidden_layers=1, num_experts_per_tok=2, n_routed_experts=3, **small)
    assert errors(*model, random_prompts([10]), 3).max() < TOLERANCE


def test_the_stand_in_counts_on(monkeypatch):
    sizes = {"vocab_size": 8192, "hidden_size": 256, "num_hidden_layers": 4, "moe_intermediate_size": 128}
    heads = {"num_attention_heads": 2, "head_dim": 64, "o_groups": 1, "o_lora_rank": 128, "q_lora_rank": 128}
    small = CONFIGS["deepseek-v4-flash"] | sizes | heads | {"n_routed_experts": 12, "index_n_heads": 2}
    monkeypatch.setitem(standins.SPECS, "small", with_quantised_projections(read_spec(small)))
    config = harsh_config(pool_memory=1 << 24, max_model_len=512)
    with closing(Engine(standins.StandIn("standin:small"), config)) as engine:
        (events,) = run(engine, [[*range(20)]], SamplingParams(temperature=0, max_tokens=3))
    assert [event.token for event in events] == [20, 21, 22]
