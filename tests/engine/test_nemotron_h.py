"""Nemotron-H against transformers. On a machine with a GPU these run on it, with graphs on."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.standin import source
from rimuru.scheduler.prefix import snapshots
from rimuru.utils.units import GIB, MIB
from tests.engine.test_exactness import PROMPTS, REPLIES, TOLERANCE, check
from tests.support.checkpoints import save_tiny
from tests.support.disk import a_third
from tests.support.engines import (
    full_logprobs,
    harsh_engine,
    logprob_table,
    oracle_errors,
    random_prompts,
    run,
    through_preemption_and_a_prefix_hit,
)
from tests.support.gguf_files import Draft, convert
from tests.support.lanes import LANES, needs_native

NANO, SUPER = "nemotron-3-nano-30b-a3b", "nemotron-3-super-120b-a12b"


@pytest.mark.parametrize("lane", ["fetch", "stream", pytest.param("cpu", marks=needs_native)])
def test_every_lane(tiny, even_split, lane):
    assert check(tiny, "nemotron_h", 2000, PROMPTS[1:], REPLIES[1:], **LANES[lane]).expert_uses[lane] > 0


def test_preempted_requests_without_a_latent(tiny):
    prompts, replies = random_prompts([20] * 3), [full_logprobs(40)] * 3
    nano = partial(tiny, moe_latent_size=None)
    assert check(nano, "nemotron_h", 60, prompts, replies, states=1, kv_offloading_size=0.01).preemptions > 0


def test_a_dense_model_resumes_after_its_reply(tiny, monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    folder, oracle = tiny("nemotron_h", hybrid_override_pattern="M-*-M-")
    with harsh_engine(folder, pool_memory=8 * MIB) as engine:
        prompts = random_prompts([40])
        replies = run(engine, prompts, full_logprobs(3))
        prompts.append([*prompts[0], *(event.token for event in replies[0]), 7, 8])
        replies += run(engine, prompts[1:], full_logprobs(3))
    assert replies[1][0].cached_tokens >= 40
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE


@needs_native
def test_experts_on_disk(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = tiny("nemotron_h", hybrid_override_pattern="MEEE*EEE")
    settings = {"expert_host_memory": a_third(model[0]), "expert_loading": "demand"}
    stats = check(lambda _: model, "nemotron_h", 400, PROMPTS[1:], REPLIES[1:], **settings)
    assert stats.disk_read_bytes > 0


def test_a_gguf_file_in_the_types_that_llama_cpp_falls_back_on(tiny, tmp_path):
    """No K-quant divides the releases' widths."""
    draft = convert(*tiny("nemotron_h", moe_intermediate_size=96))
    draft.quantise(r"up_exps|ssm_in|latent", "Q5_0")
    draft.quantise(r"down_exps|ssm_out", "Q8_0")
    files = (
        draft.write(tmp_path / "m.gguf"),
        Draft(draft.metadata, draft.tensors).write(tmp_path / "f32.gguf"),
    )
    tables = []
    for file in files:
        with harsh_engine(file, pool_memory=8 * MIB, dtype="float32") as engine:
            tables.append(logprob_table(run(engine, PROMPTS[1:2], full_logprobs(3))[0]))
    assert (tables[0] - tables[1]).abs().max() < TOLERANCE


def test_the_releases_names_with_a_draft_head_and_scales_for_the_cache(tmp_path):
    save_tiny("nemotron_h", tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    assert {"backbone.embeddings.weight", "backbone.layers.1.mixer.experts.7.up_proj.weight"} < tensors.keys()
    more = ["mtp.layers.0.eh_proj.weight", *(f"backbone.layers.2.mixer.{kv}_proj.{kv}_scale" for kv in "kv")]
    save_file(tensors | {name: torch.ones(()) for name in more}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(str(tmp_path))
    checkpoint.open().close()
    assert "layers.2.kv_scales" in checkpoint.spec().weights


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "worst", "median"), [("float32", 2e-3, 1e-3), ("bfloat16", 1.0, 0.3)])
@pytest.mark.parametrize("name", [NANO, SUPER])
def test_real_widths(tmp_path, name, dtype, worst, median):
    """With every expert chosen, no rounding can change the choice."""
    widths = {"moe_latent_size": None} | source.StandIn(f"standin:{name}").config()
    widths |= {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "max_position_embeddings": 4096}
    widths |= {"n_routed_experts": widths["num_experts_per_tok"], "vocab_size": 300}
    oracle = save_tiny(widths.pop("model_type"), tmp_path, **widths).cuda()
    settings = {"pool_memory": 3 * GIB // 2, "max_num_batched_tokens": 512, "max_num_seqs": 4}
    with harsh_engine(tmp_path, dtype=dtype, memory_policy="resident", **settings) as engine:
        prompts, replies = through_preemption_and_a_prefix_hit(engine, 1100)
    errors = oracle_errors(oracle, prompts, replies)
    print(f"{dtype}: errors of log-probabilities up to {errors.max():.1e}, median {errors.median():.1e}")
    assert replies[-1][0].cached_tokens > 1024
    assert errors.max() < worst and errors.median() < median
