"""What the reader delivers, against the parameters of the transformers model that was saved."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForImageTextToText

from rimuru.checkpoint import reader
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.source import WHOLE, Shard
from rimuru.errors import StartupError
from rimuru.units import MIB
from tests.support.checkpoints import FAMILIES, HYBRIDS

EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def gain(norm):
    """Of the module's output, so that it includes any 1 that the family adds."""
    return norm(torch.full_like(norm.weight, 2.0**20))


def attention_weights(attention):
    def qkv(kind):
        query, key, value = (getattr(getattr(attention, f"{letter}_proj"), kind) for letter in "qkv")
        heads = attention.config.num_attention_heads
        query, *gate = query.unflatten(0, (heads, -1, attention.head_dim)).unbind(1)
        return torch.cat([query.flatten(0, 1), key, value, *(rows.flatten(0, 1) for rows in gate)])

    own = {"qkv": qkv("weight"), "attention_out": attention.o_proj.weight}
    if attention.q_proj.bias is not None:
        own["qkv_bias"] = qkv("bias")
    if attention.o_proj.bias is not None:
        own["attention_out_bias"] = attention.o_proj.bias
    if hasattr(attention, "q_norm"):
        own |= {"q_norm": gain(attention.q_norm), "k_norm": gain(attention.k_norm)}
    return own


def recurrent_weights(mixer):
    own = {
        "conv": mixer.conv1d.weight[:, 0],
        "decay_log": mixer.A_log,
        "step_bias": mixer.dt_bias,
        "recurrent_norm": mixer.norm.weight,
        "recurrent_out": mixer.out_proj.weight,
    }
    if hasattr(mixer, "in_proj_qkv"):
        rows = [getattr(mixer, f"in_proj_{name}").weight for name in ("qkv", "z", "a", "b")]
    elif hasattr(mixer, "in_proj_qkvz"):
        parts = mixer.fix_query_key_value_ordering(
            mixer.in_proj_qkvz.weight.T[None], mixer.in_proj_ba.weight.T[None]
        )
        *qkvz, b, a = (part[0].flatten(1).T for part in parts)
        rows = [*qkvz, a, b]
    else:
        keys = mixer.n_groups * mixer.ssm_state_size
        x, b, c = torch.arange(mixer.conv_dim).split([mixer.intermediate_size, keys, keys])
        order = torch.cat([c, b, x])
        z, channels, dt = mixer.in_proj.weight.split(
            [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
        )
        rows = [channels[order], z, dt]
        own |= {"conv": own["conv"][order], "skip": mixer.D}
        if mixer.conv1d.bias is not None:
            own["conv_bias"] = mixer.conv1d.bias[order]
    return own | {"recurrent_in": torch.cat(rows)}


def oracle(model):
    """Dense weights by the decoder's names, and experts by (layer, expert, matrix)."""
    text = getattr(model.model, "language_model", model.model)
    weights = {"embedding": text.embed_tokens.weight, "final_norm": gain(text.norm)}
    if not model.config.tie_word_embeddings:
        weights["head"] = model.lm_head.weight
    for index, layer in enumerate(text.layers):
        own = {
            "attention_norm": gain(layer.input_layernorm),
            "mlp_norm": gain(layer.post_attention_layernorm),
        }
        mixer = getattr(layer, "linear_attn", None) or getattr(layer, "mamba", None)
        own |= recurrent_weights(mixer) if mixer else attention_weights(layer.self_attn)
        if shared := getattr(layer, "shared_mlp", None):
            own |= {"mlp_gate_up": shared.input_linear.weight, "mlp_down": shared.output_linear.weight}
        block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        if hasattr(block, "experts"):
            own["router"] = (block.gate if hasattr(block, "gate") else block.router).weight
            for expert in range(len(own["router"])):
                weights[index, expert, "gate_up"] = block.experts.gate_up_proj[expert]
                weights[index, expert, "down"] = block.experts.down_proj[expert]
        if hasattr(block, "shared_expert"):
            own["shared_gate"] = block.shared_expert_gate.weight
        if hasattr(mlp := getattr(block, "shared_expert", block), "up_proj"):
            own["mlp_gate_up"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            own["mlp_down"] = mlp.down_proj.weight
        weights |= {f"layers.{index}.{name}": weight for name, weight in own.items()}
    return weights


def read_all(path, shard=WHOLE, **placement):
    checkpoint = Checkpoint(path)
    whole = checkpoint.spec()
    divided = ("num_heads", "expert_width", "shared_width", "dense_width")
    spec = replace(
        whole,
        num_kv_heads=max(1, whole.num_kv_heads // shard.size),
        **{field: getattr(whole, field) // shard.size for field in divided},
    )
    if recurrent := whole.recurrent:
        heads = {
            name: max(1, getattr(recurrent, name) // shard.size) for name in ("key_heads", "value_heads")
        }
        spec = replace(spec, recurrent=replace(recurrent, **heads))
    shapes = spec.dense_shapes()
    experts = [(layer, expert) for layer in spec.expert_layers for expert in range(spec.num_experts)]
    for key in experts:
        shapes[*key, "gate_up"] = (2 * spec.expert_width, spec.hidden_size)
        shapes[*key, "down"] = (spec.hidden_size, spec.expert_width)
    # As an engine does it: the targets are made in inference mode, and other threads fill them.
    with torch.inference_mode():
        out = {key: torch.full(shape, torch.nan, **placement) for key, shape in shapes.items()}
    with closing(checkpoint.open(shard)) as weights, ThreadPoolExecutor(3) as threads:
        reads = [threads.submit(weights.read_dense, name, out[name]) for name in spec.dense_shapes()]
        reads += [
            threads.submit(weights.read_expert, *key, out[*key, "gate_up"], out[*key, "down"])
            for key in experts
        ]
        for read in reads:
            read.result()
    return out


def assert_reads_as_saved(checkpoint, dtype=torch.float32, device="cpu"):
    expected = {key: weight.to(device, dtype) for key, weight in oracle(checkpoint.model).items()}
    found = read_all(checkpoint.path, dtype=dtype, device=device)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return found


@pytest.fixture
def small_pieces(monkeypatch):
    """Tiny tensors then take several pieces, of which the last is short."""
    monkeypatch.setattr(reader, "_PIECE_VALUES", 900)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_is_delivered_once(saved, family, fused):
    checkpoint = saved(family, fused=fused)
    assert any(name.endswith("experts.gate_up_proj") for name in checkpoint.tensors()) == fused
    found = assert_reads_as_saved(checkpoint)
    assert sum(weight.numel() for weight in found.values()) == checkpoint.model.num_parameters()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"attention_bias": True, "tie_word_embeddings": True, "decoder_sparse_step": 2}),
        ("qwen2_moe", {"qkv_bias": False}),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_5_moe", {"attention_bias": True, "tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("qwen3_next", {"decoder_sparse_step": 2, "linear_conv_kernel_dim": 3, "linear_num_key_heads": 3}),
        ("granitemoehybrid", {"mamba_conv_bias": False, "mamba_n_groups": 1, "tie_word_embeddings": False}),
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


@pytest.mark.parametrize("fused", [False, True])
def test_a_nested_language_model_loads_without_its_extras(saved, fused):
    checkpoint = saved(fused=fused)
    tensors = {name.replace("model.", "model.language_model."): t for name, t in checkpoint.tensors().items()}
    extras = (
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
    assert_reads_as_saved(checkpoint)
    del tensors[EMBEDDING]
    checkpoint.store(tensors)
    assert_reads_as_saved(checkpoint)


def test_a_tied_head_that_differs_from_the_embedding_is_refused(saved, small_pieces):
    checkpoint = saved("granitemoe")
    tensors = checkpoint.tensors()
    tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
    tensors["lm_head.weight"][-1, -1] += 1
    checkpoint.store(tensors)
    with pytest.raises(StartupError, match="set tie_word_embeddings to false"):
        Checkpoint(checkpoint.path).open()
    checkpoint.edit("config.json", tie_word_embeddings=False)
    assert torch.equal(read_all(checkpoint.path)["head"], tensors["lm_head.weight"])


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
    if name in ("mlp_gate_up", "gate_up"):
        return torch.cat([piece.chunk(2)[half] for half in (0, 1) for piece in slices])
    if name in ("qkv", "qkv_bias"):
        query_rows = spec.num_heads * spec.head_size // len(slices)
        queries = [piece[:query_rows] for piece in slices]
        keys, values = zip(*(piece[query_rows:].chunk(2) for piece in slices), strict=True)
        repeats = max(1, len(slices) // spec.num_kv_heads)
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
    delta, keys = spec.recurrent.kind == "gated_delta", key_heads * spec.recurrent.key_size
    values, queries, kv = spec.recurrent.value_width, 4 * spec.head_size, 2 * spec.head_size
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
    gate_up, down, qkv = torch.empty(1024, 1024), torch.empty(1024, 512), torch.empty(2048, 1024)
    with closing(checkpoint.open()) as weights:
        weights.read_expert(23, 31, gate_up, down)
        weights.read_dense("layers.23.qkv", qkv)
    with safe_open(checkpoint.tokenizer_folder() / "model.safetensors", "pt") as file:

        def stored(name):
            return file.get_tensor(f"model.layers.23.{name}.weight").float()

        assert torch.equal(gate_up, stored("block_sparse_moe.input_linear")[31])
        assert torch.equal(down, stored("block_sparse_moe.output_linear")[31])
        assert torch.equal(qkv, torch.cat([stored(f"self_attn.{letter}_proj") for letter in "qkv"]))
