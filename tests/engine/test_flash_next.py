"""What Qwen3.8-Flash-Next has beyond the other hybrids, against transformers."""

import os
import shutil
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.standin import source as standins
from rimuru.checkpoint.standin.specs import CONFIGS
from rimuru.engine.engine import Engine
from rimuru.errors import EngineError, StartupError
from rimuru.kernels import native
from rimuru.kernels.operands import Counters
from rimuru.models.registry import read_spec
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span, StepPlan
from tests.support.checkpoints import END_TOKEN, save_tiny, use_plain_pytorch
from tests.support.engines import (
    full_logprobs,
    harsh_config,
    harsh_engine,
    oracle_errors,
    pool_memory,
    random_prompts,
    run,
)
from tests.support.graphs import pad_passes
from tests.support.quantised import EXPERTS, Fp8, Mixed, Nvfp4, save_quantised

FAMILY, TOLERANCE = "qwen4_exp", 1e-3
TABLE = "model.language_model.layers.2.ple.ple_embedding."
PROMPTS = random_prompts([45, 3])
NVIDIAS = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        TABLE + "ngram_embedding": {"quant_algo": "FP8"},
        **{f"model.language_model.layers.{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in range(4)},
        "mtp.layers.0.mlp.experts": {"quant_algo": "FP8_PB_WO", "group_size": 128},
    },
}


def errors(folder, oracle, prompts=PROMPTS, **settings):
    size = pool_memory(folder, 200, **settings)
    with harsh_engine(folder, pool_memory=size, max_num_batched_tokens=19, **settings) as engine:
        return oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(6)))


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_ngrams_start_afresh_after_the_end_token(tiny):
    prompts = [[5, END_TOKEN, 6, 7, END_TOKEN, END_TOKEN, 8] * 3, [END_TOKEN], [9, END_TOKEN]]
    assert errors(*tiny(FAMILY), prompts).max() < TOLERANCE


def test_other_shapes_and_two_tables_in_one_tensor_each(tmp_path):
    streams = {"hc_count": 3, "output_gate_type": "silu", "norm_topk_prob": False}
    index = {"indexer_compress_ratio": 3, "indexer_budget": 6, "indexer_head_dim": 8}
    ngrams = {
        "ple_layer_ids": [3, 1],
        "ngram_size": 4,
        "ple_embed_dim": 30,
        "ple_conv_kernel_size": 2,
        "seed": 9,
    }
    oracle = save_tiny(FAMILY, tmp_path, fused=True, **streams | index | ngrams)
    assert errors(tmp_path, oracle).max() < TOLERANCE


@pytest.mark.parametrize("layout", [Fp8((32, 32)), Mixed(NVIDIAS, {"": Nvfp4()})], ids=["fp8", "nvfp4"])
def test_quantised_experts_beside_a_table_in_fp8(tmp_path, layout):
    oracle = save_quantised(FAMILY, tmp_path, layout, EXPERTS, moe_intermediate_size=64)
    use_plain_pytorch(oracle)
    table = oracle.model.layers[2].ple.ple_embedding.ngram_embedding.weight
    table.copy_((table * 64).to(torch.float8_e4m3fn).float() / 64)

    def to_fp8(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[TABLE + "ngram_embedding.weight_scale"] = torch.tensor([1 / 64], dtype=torch.bfloat16)

    rewrite(tmp_path, to_fp8)
    assert errors(tmp_path, oracle).max() < TOLERANCE


@pytest.mark.skipif(not find_spec("gguf"), reason="needs the gguf package")
def test_a_gguf_file_with_its_own_multipliers_and_a_quantised_table(tmp_path):
    from tests.support.gguf_files import convert

    oracle = save_tiny(FAMILY, tmp_path)
    hashes = oracle.model.layers[2].ple.ple_embedding
    hashes.layer_multipliers.add_(2)
    draft = convert(tmp_path, oracle)
    draft.metadata["qwen4exp.attention.compress_ratios"] = [0] * 4  # as the converter may leave them
    draft.quantise("per_layer_token_embd", "Q4_0")
    hashes.ngram_embedding.weight.copy_(torch.from_numpy(draft.tensors["per_layer_token_embd.weight"]))
    assert errors(draft.write(tmp_path / "m.gguf"), oracle, dtype="float32").max() < TOLERANCE
    draft.metadata["qwen4exp.ple.head_offsets"] = [0] * 4
    with pytest.raises(StartupError, match=r"ple\.head_offsets in .*other\.gguf"):
        open_model(draft.write(tmp_path / "other.gguf"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own.pop(TABLE + "ngram_embedding.shard_2.weight"), r"1 missing: .*shard_2\.weight"),
        (lambda own: own[TABLE + "layer_multipliers"].add_(2), "layer_multipliers' is not what seed"),
        (
            lambda own: own.update({TABLE + "ngram_embedding.weight_scale_2": torch.ones(1)}),
            r"1 unexpected: .*weight_scale_2",
        ),
        (
            lambda own: own.update({n: own[n].to(torch.float8_e4m3fn) for n in own if ".shard_" in n}),
            r"1 missing: .*ngram_embedding\.weight_scale",
        ),
    ],
    ids=["a shard short", "other hashes", "nvfp4", "fp8 without a scale"],
)
def test_a_table_that_cannot_be_served_is_refused_by_name(tiny, tmp_path, change, message):
    rewrite(folder := shutil.copytree(tiny(FAMILY)[0], tmp_path / "model"), change)
    with pytest.raises(StartupError, match=message):
        Engine(Checkpoint(str(folder)), harsh_config(pool_memory=1 << 24))


def test_without_the_library_the_start_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(native, "unavailable_reason", lambda: "no compiler was found")
    with pytest.raises(StartupError, match=r"n-gram table .* no compiler was found"):
        Engine(Checkpoint(str(tiny(FAMILY)[0])), harsh_config(pool_memory=1 << 24))


def test_a_table_that_is_cut_short_while_serving_gives_no_token(tiny, tmp_path):
    folder = shutil.copytree(tiny(FAMILY)[0], tmp_path / "model")
    with harsh_engine(folder, pool_memory=1 << 24) as engine:
        os.truncate(folder / "model.safetensors", 0)
        engine.add("0", [1, 2], SamplingParams())
        with pytest.raises(EngineError, match="a file has been truncated"):
            while engine.step(pytest.fail):
                pass


def test_a_prompts_step_reads_ahead_the_rows_that_the_next_asks_for(tiny, monkeypatch):
    first, second, third = random_prompts([70, 30, 45])
    first[17] = first[37] = second[0] = END_TOKEN
    with harsh_engine(tiny(FAMILY)[0], pool_memory=1 << 24, max_num_batched_tokens=19) as engine:
        table, ahead, asked = engine._runner._model.tables[2], [], []
        monkeypatch.setattr(table, "read_ahead", lambda ids: ahead.append(sorted(ids.flatten().tolist())))
        monkeypatch.setattr(engine._runner, "_prompts_replay", False)
        for name, prompt in zip("abc", (first, second, third), strict=True):
            engine.add(name, prompt, SamplingParams(max_tokens=1))
        for _ in range(8):
            engine.step(list)
            engine._finish(list)
            asked.append(sorted(table.mailbox.ids.flatten()[: table.mailbox.request[1]].tolist()))
    assert ahead == asked[1:]


def test_decode_steps_read_nothing_ahead(tiny, monkeypatch):
    with harsh_engine(tiny(FAMILY)[0], pool_memory=1 << 24, max_num_seqs=1) as engine:
        monkeypatch.setattr(engine._runner._model.tables[2], "read_ahead", pytest.fail)
        engine.add("short", [1, 2], SamplingParams(max_tokens=9, ignore_eos=True))
        engine.add("waiting", PROMPTS[0], SamplingParams())
        for _ in range(4):
            engine.step(list)
        assert engine.stats().waiting == 1


def test_rows_that_come_too_late_cost_only_time(tiny, caplog):
    """The threads take no request while the mailbox says that they are still answering another."""
    folder, oracle = tiny(FAMILY)
    with harsh_engine(folder, pool_memory=1 << 24) as engine:
        runner, held = engine._runner, []
        mailbox, recover = runner._model.tables[2].mailbox, runner.recover

        def hold():
            if not held and engine.stats().steps == 2:
                engine._finish(lambda events: replies.extend(events))
                held.append(int(mailbox.done))
                mailbox.done.fill_(-1)

        def release():
            assert runner._context.counters[Counters.CPU_STALLED]
            mailbox.done.fill_(held[0])
            recover()

        runner.recover, replies = release, []
        engine.add("0", PROMPTS[0], full_logprobs(8))
        while engine.step(replies.extend):
            hold()
        if not runner._graphs:
            pad_passes(engine)
        assert not runner.replays_graph(StepPlan(spans=[Span("", 0, [0] * 20, 0, None, None, 0)]))
    assert len(replies) == 8 and "The disk or the CPU lane gave no answer" in caplog.text
    assert oracle_errors(oracle, PROMPTS[:1], [replies]).max() < TOLERANCE


def test_the_stand_in_counts_on_from_a_table_that_is_written_once(tmp_path, monkeypatch):
    full = CONFIGS["qwen3.8-flash-next"]
    assert read_spec(full).ngram_blocks[1].table_rows * 160 * 2 > 16 << 30
    small = CONFIGS["tiny-hybrid"] | {"model_type": FAMILY, "ngram_vocab_size_base": 50, "eos_token_id": 0}
    monkeypatch.setitem(standins.SPECS, "small", read_spec(full | small | {"indexer_budget": 8}))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with closing(Engine(standins.StandIn("standin:small"), harsh_config(pool_memory=1 << 24))) as engine:
        (events,) = run(engine, [[*range(20)]], SamplingParams(temperature=0, max_tokens=3))
    assert [event.token for event in events] == [20, 21, 22]
    (path,) = tmp_path.glob("rimuru/standin-table-*")
    whole = path.read_bytes()
    os.truncate(path, 1001)  # as if a start had been interrupted
    standins.StandIn("standin:small").open().table(1)
    assert path.read_bytes() == whole
