"""`--dense-quantization`, from the reader to the logits. With a GPU the engines run on it."""

import json
import threading
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint import rounding
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.source import WHOLE, Shard
from rimuru.checkpoint.standin.source import StandIn
from rimuru.cli.main import main
from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.utils.units import MIB
from tests.checkpoint.test_quantise import half_step
from tests.support.checkpoints import save_tiny
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, random_prompts, run
from tests.support.quantised import EVERYTHING, EXPERTS, Gptq, save_quantised
from tests.support.weights import read_all

ROUNDED = ("qkv", "attention_out", "recurrent_in", "recurrent_out", "mlp_gate_up", "mlp_down", "head")
SHARED = {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 96, "mlp_only_layers": []}
LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 64, "pool_memory": 8 * MIB}
PROMPTS = random_prompts([3, 41])


def served(source, name="int8", **settings):
    return as_served(source, EngineConfig(dense_quantization=name, **settings))


def held_bytes(source, name):
    with closing(source.open()) as weights:
        return sum(part.nbytes for part in weights.dense_parts(name, "float32"))


@pytest.mark.parametrize(
    ("family", "name", "shard"),
    [("qwen3_5_moe", "int8", WHOLE), ("qwen2_moe", "fp8", Shard(1, 2)), ("gpt_oss", "int8", WHOLE)],
)
def test_projections_and_head_are_rounded_and_nothing_else_changes(tiny, family, name, shard):
    source = Checkpoint(str(tiny(family)[0]))
    plain, found = read_all(source, shard), read_all(served(source, name), shard)
    assert "head" in plain
    for key, weight in plain.items():
        error = (found[key] - weight).abs()
        if isinstance(key, str) and key.rpartition(".")[2] in ROUNDED:
            assert error.any() and (error <= 1.001 * half_step(weight, name)).all(), key
        else:
            assert not error.any(), key


def test_rows_that_a_release_has_quantised_keep_their_codes(tmp_path):
    save_quantised("qwen2_moe", tmp_path, Gptq(), EXPERTS + "|q_proj.w", **SHARED)
    source, name = Checkpoint(str(tmp_path)), "layers.0.qkv"
    with closing(served(source).open()) as weights:
        queries, others = weights.dense_parts(name, "float32")
    assert (queries.format.code, others.format.code) == ("int4", "int8")
    plain = read_all(source)[name]
    error = (read_all(served(source))[name] - plain).abs()
    assert not error[: queries.rows].any() and error.any()
    assert (error <= 1.001 * half_step(plain, "int8")).all()


@pytest.mark.parametrize(("name", "tied", "experts"), [("int8", True, "int8"), ("fp8", False, None)])
def test_the_engine_matches_transformers_on_the_rounded_weights(tmp_path, name, tied, experts):
    oracle = save_tiny("qwen2_moe", tmp_path, tie_word_embeddings=tied, **SHARED)
    source = served(Checkpoint(str(tmp_path)), name, quantization=experts)
    settings = LIMITS | {"dense_quantization": name, "quantization": experts}
    with harsh_engine(tmp_path, **settings) as engine:
        replies = run(engine, PROMPTS, full_logprobs(4))
    assert oracle_errors(oracle, PROMPTS, replies).max() > 3e-3

    found, head = read_all(source), "embedding" if tied else "head"
    oracle.lm_head.weight.data.copy_(found[head])
    for number, layer in enumerate(oracle.model.layers):
        attention, shared = layer.self_attn, layer.mlp.shared_expert
        for key, modules in {
            "qkv": (attention.q_proj, attention.k_proj, attention.v_proj),
            "attention_out": (attention.o_proj,),
            "mlp_gate_up": (shared.gate_proj, shared.up_proj),
            "mlp_down": (shared.down_proj,),
        }.items():
            pieces = found[f"layers.{number}.{key}"].split([each.out_features for each in modules])
            for module, rows in zip(modules, pieces, strict=True):
                module.weight.data.copy_(rows)
        for matrix in ("gate_up", "down"):
            for expert, weight in enumerate(getattr(layer.mlp.experts, f"{matrix}_proj").data):
                weight.copy_(found[number, expert, matrix])
    assert oracle_errors(oracle, PROMPTS, replies).max() < 1e-3
    planned = source.spec().dense_bytes("float32")
    for key in (head, "layers.0.attention_out"):
        assert planned[key] == held_bytes(source, key)


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_a_stand_in_still_counts_upwards(name):
    with harsh_engine("standin:tiny-int4", dense_quantization=name, **LIMITS) as engine:
        (reply,) = run(engine, [[5, 6, 7]], full_logprobs(3))
    assert [event.token for event in reply] == [8, 9, 10]


def test_a_model_with_nothing_left_to_round_is_refused(tmp_path):
    save_quantised("qwen2_moe", tmp_path, Gptq(), EVERYTHING, **SHARED)
    for source in (StandIn("standin:tiny-q4_k_m"), Checkpoint(str(tmp_path))):
        with pytest.raises(StartupError, match=r"is int8, but .* quantised already: leave the flag out"):
            served(source).open()
    with pytest.raises(StartupError, match="--dense-quantization is 'int4': use int8 or fp8"):
        EngineConfig(dense_quantization="int4")


def test_a_value_that_is_not_finite_is_named(tmp_path):
    save_tiny("qwen2_moe", tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"][3, 4] = torch.inf
    save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(StartupError, match=r"layers\.1\.attention_out holds a value that is not finite"):
        read_all(served(Checkpoint(str(tmp_path))))


def test_a_matrix_above_the_cap_is_held_alone(monkeypatch):
    monkeypatch.setattr(rounding, "_MOST_PLAIN_BYTES", 10)
    budget, entered = rounding._PlainBudget(), threading.Event()

    def enter():
        with budget.taken(11):
            entered.set()

    with budget.taken(4), budget.taken(6):
        threading.Thread(target=enter, daemon=True).start()
        assert not entered.wait(0.05)
    assert entered.wait(30)


def test_the_plan_gives_the_freed_memory_to_experts(capsys):
    plans = []
    for flags in ([], ["--dense-quantization", "int8"]):
        assert not main(["plan", "standin:qwen3.5-122b-a10b-int4", "--device-memory=24GiB", "--json", *flags])
        plans.append(json.loads(capsys.readouterr().out))
    plain, rounded = plans
    assert 0.5 < rounded["gpu_bytes"]["dense"] / plain["gpu_bytes"]["dense"] < 0.54
    assert rounded["experts"]["resident"] > 1.3 * plain["experts"]["resident"]
    assert rounded["decode"][0]["tokens_per_second"] > 1.2 * plain["decode"][0]["tokens_per_second"]
