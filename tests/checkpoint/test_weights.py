"""What the reader delivers, against the parameters of the transformers model that was saved."""

import os
from contextlib import closing

import psutil
import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForImageTextToText

from rimuru.blocks.recurrent import GatedDeltaBlock, RecurrentBlock
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.safetensors import reader
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Expert
from rimuru.utils.units import MIB
from tests.support.checkpoints import FAMILIES, HYBRIDS
from tests.support.specs import first
from tests.support.weights import oracle, read_all, stored_values

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def assert_reads_as_saved(checkpoint, dtype=torch.float32, device="cpu"):
    expected = {key: weight.to(device, dtype) for key, weight in oracle(checkpoint.model).items()}
    found = read_all(checkpoint.path, dtype=dtype, device=device)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return found


@pytest.fixture
def small_pieces(monkeypatch):
    """Tiny tensors then take several pieces, of which the last is short."""
    monkeypatch.setattr(reader, "PIECE_VALUES", 900)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_is_delivered_once(saved, family, fused):
    checkpoint = saved(family, fused=fused)
    assert any(name.endswith("experts.down_proj") for name in checkpoint.tensors()) == (
        fused or family in ("gpt_oss", "gemma4")
    )
    found = assert_reads_as_saved(checkpoint)
    assert sum(weight.numel() for weight in found.values()) == stored_values(checkpoint.model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"attention_bias": True, "tie_word_embeddings": True, "decoder_sparse_step": 2}),
        ("qwen2_moe", {"qkv_bias": False}),
        ("glm4_moe", {"attention_bias": False, "use_qk_norm": False, "first_k_dense_replace": 0}),
        ("llama", {"attention_bias": True}),
        ("qwen3", {}),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_5_moe", {"attention_bias": True, "tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("qwen3_next", {"decoder_sparse_step": 2, "linear_conv_kernel_dim": 3, "linear_num_key_heads": 3}),
        ("granitemoehybrid", {"mamba_conv_bias": False, "tie_word_embeddings": False}),
    ],
)
def test_optional_weights_follow_the_config(saved, family, options):
    assert_reads_as_saved(saved(family, **options))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_any_float_type_converts_to_any_other(saved, small_pieces, stored, device):
    checkpoint = saved("granitemoe", dtype=stored)
    assert checkpoint.tensors()[EMBEDDING].dtype == getattr(torch, stored)
    assert Checkpoint(checkpoint.path).spec().dtype == stored
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert_reads_as_saved(checkpoint, dtype, device)


@pytest.mark.parametrize("value", [65520.0, -1e6])
def test_overflow_of_float16_is_refused(saved, value):
    checkpoint = saved()
    tensors = checkpoint.tensors()
    tensors[EXPERT][-1, -1] = 65504.0
    checkpoint.store(tensors)
    assert read_all(checkpoint.path, dtype=torch.float16)[2, 5, "gate_up"][-1, -1] == 65504.0
    tensors[EXPERT][-1, -1] = value
    checkpoint.store(tensors)
    with pytest.raises(StartupError, match=rf"{EXPERT}.*--dtype bfloat16"):
        read_all(checkpoint.path, dtype=torch.float16)
    assert read_all(checkpoint.path)[2, 5, "gate_up"][-1, -1] == value


@pytest.mark.parametrize(("fused", "depth"), [(False, 1), (True, 1), (False, 3), (False, 0)])
def test_a_nested_language_model_loads_without_its_extras(saved, fused, depth):
    checkpoint, prefix = saved(fused=fused), "model." + "language_model." * depth
    tensors = {name.replace("model.", prefix): tensor for name, tensor in checkpoint.tensors().items()}
    extras = (
        "model.language_model.visual.merger.norm.bias",
        "model.visual.blocks.0.attn.qkv.weight",
        "mtp.layers.0.mlp.experts.0.down_proj.weight",
        "mtp.layers.0.input_layernorm.weight",
        "model.language_model.layers.1.self_attn.rotary_emb.inv_freq",
    )
    checkpoint.store(tensors | {name: torch.zeros(64, dtype=torch.int64) for name in extras})
    assert_reads_as_saved(checkpoint)


@pytest.mark.parametrize("fused", [False, True])
def test_qwen3_5_loads_as_published_and_misses_no_expert(saved, fused):
    checkpoint = saved("qwen3_5_moe", dtype="bfloat16")
    config = AutoConfig.from_pretrained(checkpoint.folder)
    config.vision_config.update(
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model, whole.lm_head = checkpoint.model.model, checkpoint.model.lm_head
    whole.save_pretrained(checkpoint.folder, save_original_format=not fused)
    tensors = {
        name: tensor if name.endswith(("A_log", "linear_attn.norm.weight")) else tensor.bfloat16()
        for name, tensor in checkpoint.tensors().items()
    }
    tensors["mtp.layers.0.mlp.experts.0.down_proj.weight"] = torch.zeros(64, 48)
    assert "model.visual.blocks.0.attn.qkv.weight" in tensors
    checkpoint.store(tensors)
    assert_reads_as_saved(checkpoint)

    lost = "model.language_model.layers.2.mlp.experts." + ("down_proj" if fused else "5.down_proj.weight")
    del tensors[lost]
    checkpoint.store(tensors | {lost.replace("model.language_model", "mtp"): torch.zeros(1)})
    with pytest.raises(StartupError, match=f"1 missing: '{lost}'"):
        Checkpoint(checkpoint.path).open()


def test_qwen3_5_loads_as_a_text_model_too(saved):
    checkpoint = saved("qwen3_5_moe")
    checkpoint.model.save_pretrained(checkpoint.folder)
    assert '"model_type": "qwen3_5_moe_text"' in (checkpoint.folder / "config.json").read_text()
    assert_reads_as_saved(checkpoint)


def test_glms_draft_layer_is_passed_over_and_a_further_layer_is_not(saved):
    checkpoint = saved("glm4_moe")
    drafts = ("eh_proj.weight", "embed_tokens.weight", "mlp.experts.0.up_proj.weight")
    checkpoint.store(checkpoint.tensors() | {f"model.layers.3.{name}": torch.ones(2) for name in drafts})
    assert_reads_as_saved(checkpoint)
    checkpoint.store(checkpoint.tensors() | {"model.layers.4.eh_proj.weight": torch.ones(2)})
    with pytest.raises(StartupError, match=r"1 unexpected: 'model\.layers\.4\."):
        Checkpoint(checkpoint.path).open()


def test_stored_rope_tables_are_skipped(saved):
    checkpoint = saved("mixtral")
    tables = ("model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.inv_freq")
    checkpoint.store(checkpoint.tensors() | {name: torch.ones(8) for name in tables})
    assert_reads_as_saved(checkpoint)


def test_files_are_taken_from_the_index(saved):
    checkpoint = saved("qwen2_moe")
    checkpoint.split(lambda name: f"model.safetensors-{len(name) % 3}-of-3.safetensors")
    (checkpoint.folder / "consolidated.safetensors").write_text("never read")
    assert_reads_as_saved(checkpoint)


def test_a_tied_head_may_be_stored_under_either_name_or_both(saved, small_pieces):
    checkpoint = saved("granitemoe")
    tensors = checkpoint.tensors()
    tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
    checkpoint.store(tensors)
    found = read_all(checkpoint.path)
    assert torch.equal(found["head"], tensors[EMBEDDING]) and torch.equal(found["embedding"], found["head"])
    del tensors[EMBEDDING]
    checkpoint.store(tensors)
    assert_reads_as_saved(checkpoint)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, f"1 missing: '{EXPERT}'"),
        ({"lm_head.weight": None}, "1 missing: 'lm_head.weight'"),
        (
            {EXPERT.replace("5", "8"): torch.zeros(48, 64)},
            "1 unexpected: 'model.layers.2.mlp.experts.8.up_proj",
        ),
        ({EXPERT + "_scale_inv": torch.zeros(1)}, f"1 unexpected: '{EXPERT}_scale_inv'"),
        ({"model.layers.0.mtp.weight": torch.zeros(1)}, "1 unexpected: 'model.layers.0.mtp.weight'"),
        ({f"extra.{index}": torch.zeros(1) for index in range(7)}, "7 unexpected: 'extra.0', .* and 2 more"),
        (
            {EXPERT: torch.zeros(64, 48)},
            rf"1 of the wrong shape: '{EXPERT}' is \[64, 48\] instead of \[48, 64\]",
        ),
        ({EXPERT: torch.zeros(48, 64, dtype=torch.int8)}, f"1 of a type other than .*'{EXPERT}' is 'I8'"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named_before_any_is_read(saved, changes, message):
    checkpoint = saved()
    checkpoint.store({name: t for name, t in (checkpoint.tensors() | changes).items() if t is not None})
    with pytest.raises(StartupError, match=message):
        Checkpoint(checkpoint.path).open()


def test_transposed_fused_experts_are_refused(saved):
    checkpoint = saved(fused=True)
    tensors = checkpoint.tensors()
    checkpoint.store({name: t.mT.contiguous() if t.dim() == 3 else t for name, t in tensors.items()})
    with pytest.raises(StartupError, match=r"6 of the wrong shape: .*\[8, 64, 96\] instead of \[8, 96, 64\]"):
        Checkpoint(checkpoint.path).open()


def reassemble(key, slices, spec):
    name = key[2] if isinstance(key, tuple) else key.rpartition(".")[2]
    if name in ("attention_out", "mlp_down", "down"):
        return torch.cat(slices, dim=1)
    if name == "sinks":
        return torch.cat(slices)
    if name in ("mlp_gate_up", "gate_up", "gate_up_bias"):
        return torch.cat([piece.chunk(2)[half] for half in (0, 1) for piece in slices])
    if name in ("qkv", "qkv_bias"):
        query_rows = first(spec).heads * first(spec).head_size // len(slices)
        queries = [piece[:query_rows] for piece in slices]
        keys, values = zip(*(piece[query_rows:].chunk(2) for piece in slices), strict=True)
        repeats = max(1, len(slices) // first(spec).kv_heads)
        for rank in range(len(slices)):
            assert torch.equal(slices[rank][query_rows:], slices[rank - rank % repeats][query_rows:])
        return torch.cat([*queries, *keys[::repeats], *values[::repeats]])
    assert all(torch.equal(piece, slices[0]) for piece in slices)
    return slices[0]


@pytest.mark.parametrize(
    ("family", "fused", "size"),
    [
        ("qwen3_moe", False, 2),
        ("qwen3_moe", True, 4),
        ("qwen2_moe", False, 2),
        ("mixtral", False, 6),
        ("granitemoe", False, 4),
        ("gpt_oss", False, 2),
        ("glm4_moe", False, 2),
        ("llama", False, 2),
    ],
)
def test_the_ranks_slices_make_up_the_whole(saved, small_pieces, family, fused, size):
    checkpoint = saved(family, fused=fused)
    spec = Checkpoint(checkpoint.path).spec()
    ranks = [read_all(checkpoint.path, Shard(rank, size)) for rank in range(size)]
    whole = {key: reassemble(key, [rank[key] for rank in ranks], spec) for key in ranks[0]}
    torch.testing.assert_close(whole, oracle(checkpoint.model), rtol=0, atol=0)


@pytest.mark.parametrize("key_heads", [1, 4])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_rank_gets_its_own_heads_of_a_hybrid(saved, family, key_heads):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": 8}
    checkpoint = saved(family, **{"mamba_n_groups": key_heads} if family == "granitemoehybrid" else heads)
    spec, whole = Checkpoint(checkpoint.path).spec(), oracle(checkpoint.model)
    found = read_all(checkpoint.path, Shard(1, 2))
    block, size = first(spec, RecurrentBlock), first(spec).head_size
    delta, keys = isinstance(block, GatedDeltaBlock), key_heads * block.key_size
    values, queries, kv = block.value_heads * block.value_size, 4 * size, 2 * size
    for name, parts in {
        "layers.0.recurrent_in": [keys, keys, values, values, 8] + [8] * delta,
        "layers.0.conv": [keys, keys, values],
        "layers.0.decay_log": [8],
        "layers.1.qkv": [queries, kv, kv] + [queries] * delta,
        "layers.1.mlp_gate_up": [112, 112],
    }.items():
        repeated = 2 if key_heads == 1 and name.endswith(("recurrent_in", "conv")) else 0
        pieces = whole[name].split(parts)
        assert torch.equal(
            found[name], torch.cat([*pieces[:repeated], *(p.chunk(2)[1] for p in pieces[repeated:])])
        )
    assert torch.equal(found["layers.0.recurrent_out"], whole["layers.0.recurrent_out"].chunk(2, dim=1)[1])
    assert torch.equal(
        found["layers.0.recurrent_norm"], whole["layers.0.recurrent_norm"].chunk(2 - delta)[-1]
    )


def test_recurrent_heads_limit_a_split(saved):
    with pytest.raises(StartupError, match=r"6 recurrent value heads.* 4 ways: use one of 1, 2$"):
        Checkpoint(saved("qwen3_next").path).open(Shard(0, 4))


def test_a_split_that_does_not_divide_lists_those_that_do(saved):
    checkpoint = Checkpoint(saved("mixtral").path)
    with pytest.raises(StartupError, match=r"do not split 3 ways: use one of 1, 2, 6$"):
        checkpoint.open(Shard(0, 3))
    with pytest.raises(ValueError, match="rank outside"):
        checkpoint.open(Shard(2, 2))


@pytest.mark.parametrize(
    "target", [torch.empty(64, 8), torch.empty(64, 8).T, torch.empty(8, 64, dtype=torch.int32)]
)
def test_an_unfit_target_is_refused(saved, target):
    with closing(Checkpoint(saved().path).open()) as weights, pytest.raises(ValueError, match=r"\[8, 64\]"):
        weights.read_dense("layers.0.router", target)


def test_short_reads_are_continued(saved, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, [buffers[0][:4099]], at))
    assert_reads_as_saved(saved())


def test_a_file_that_shrinks_while_it_is_read_is_an_error(saved):
    checkpoint = saved()
    with closing(Checkpoint(checkpoint.path).open()) as weights:
        os.truncate(checkpoint.folder / "model.safetensors", 20_000)
        with pytest.raises(StartupError, match="was truncated while"):
            weights.read_dense("embedding", torch.empty(300, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reading_holds_no_second_copy(saved, monkeypatch, dtype):
    checkpoint, vocab = saved("granitemoe"), 1 << 20
    checkpoint.store(checkpoint.tensors() | {EMBEDDING: torch.full((vocab, 64), 3, dtype=torch.bfloat16)})
    checkpoint.edit("config.json", vocab_size=vocab)
    target = torch.ones(vocab, 64, dtype=dtype)  # 128 MiB
    process, preadv = psutil.Process(), os.preadv
    resident = [process.memory_info().rss]

    def watched(*arguments):
        count = preadv(*arguments)
        resident.append(process.memory_info().rss)
        return count

    monkeypatch.setattr(os, "preadv", watched)
    with closing(Checkpoint(checkpoint.path).open()) as weights:
        weights.read_dense("embedding", target)
        resident.append(process.memory_info().rss)
    assert target.min() == target.max() == 3
    assert max(resident) - resident[0] < 32 * MIB
    assert not [file for file in process.open_files() if checkpoint.path in file.path]


@pytest.mark.real_model
def test_real_granite_reads_as_the_safetensors_library_reads_it():
    checkpoint = Checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
    assert checkpoint.end_tokens() == {0}
    page = checkpoint.spec().page_layouts("float32")[0]
    expert, qkv = Expert.at(torch.empty(page.nbytes, dtype=torch.uint8), page), torch.empty(2048, 1024)
    with closing(checkpoint.open()) as weights:
        weights.read_expert(23, 31, expert)
        weights.read_dense("layers.23.qkv", qkv)
    with safe_open(checkpoint.tokenizer_folder() / "model.safetensors", "pt") as file:

        def stored(name):
            return file.get_tensor(f"model.layers.23.{name}.weight").float()

        assert torch.equal(expert.gate_up.values, stored("block_sparse_moe.input_linear")[31])
        assert torch.equal(expert.down.values, stored("block_sparse_moe.output_linear")[31])
        assert torch.equal(qkv, torch.cat([stored(f"self_attn.{letter}_proj") for letter in "qkv"]))
