"""A GGUF file gives the model of the checkpoint that it was converted from."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from rimuru.blocks.attention import Rope, RotaryBlock
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.shards import valid_sizes
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.models.registry import FAMILIES
from rimuru.models.rotary import rotary_table
from tests.support.deepseek_v4 import as_gguf
from tests.support.gguf_files import convert
from tests.support.weights import read_all


def assert_same_weights(source, original, shard=Shard(0, 1)):  # noqa: B008 (a tuple)
    ours, theirs = read_all(source, shard), read_all(original, shard)
    assert ours.keys() == theirs.keys()
    for name in ours:
        slack = 1e-6 if str(name).endswith("decay_log") else 0
        torch.testing.assert_close(ours[name], theirs[name], atol=slack, rtol=0, msg=f"{name} of {shard}")


def meaning(spec):
    """Without what only tells how the weights are stored. RoPE is given as its table."""
    tables = []

    def without_rope(_, block):
        tables.append(rotary_table(50, *block.rope))
        return replace(block, rope=Rope(block.rope.rotated, 1.0))

    spec = replace(spec.with_blocks(RotaryBlock, without_rope), family=FAMILIES[spec.family].wire)
    spec = replace(spec, draft_layers=0, draft_head=None)
    return replace(spec, quant_method=None, piece_formats={}, norms_add_one=False), tables


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_its_checkpoints_spec_and_weights_on_any_ranks(tiny, tmp_path, family):
    # A file states V4's ratios only as its release has them.
    write, settings = (as_gguf, {"compress_rates": None}) if family == "deepseek_v4" else (convert, {})
    folder, model = tiny(family, **settings)
    source = pickle.loads(pickle.dumps(open_model(write(folder, model).write(tmp_path / "m.gguf"))))
    original = Checkpoint(str(folder))
    (spec, tables), (original_spec, original_tables) = meaning(source.spec()), meaning(original.spec())
    assert spec == original_spec
    torch.testing.assert_close(tables, original_tables)
    assert valid_sizes(source.spec()) == valid_sizes(original.spec()) != [1]
    for size in valid_sizes(spec):
        for rank in {0, size - 1}:
            assert_same_weights(source, original, Shard(rank, size))


def test_biases_are_permuted_with_their_rows(tiny, tmp_path):
    folder, model = tiny("granitemoe", attention_bias=True)
    assert_same_weights(
        open_model(convert(folder, model).write(tmp_path / "m.gguf")), str(folder), Shard(1, 2)
    )


@pytest.mark.parametrize(
    ("family", "stack", "members"),
    [
        ("qwen2_moe", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("mixtral", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen3_5_moe", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen3_5_moe", "attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("qwen3_5_moe", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("qwen3_moe", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_tensors_may_be_stacked(tiny, tmp_path, family, stack, members):
    folder, model = tiny(family)
    draft = convert(folder, model)
    for name in (firsts := [name for name in draft.tensors if f".{members[0]}." in name]):
        parts = [draft.tensors.pop(name.replace(members[0], member)) for member in members]
        draft.tensors[name.replace(members[0], stack)] = np.concatenate(parts, axis=int("exps" in stack))
    assert firsts
    assert_same_weights(open_model(draft.write(tmp_path / "m.gguf")), str(folder), Shard(1, 2))


def test_an_older_qwen3_next_keeps_its_projection_whole(tiny, tmp_path):
    folder, model = tiny("qwen3_next")
    draft = convert(folder, model)
    for layer in (0, 2):
        del draft.tensors[f"blk.{layer}.attn_qkv.weight"], draft.tensors[f"blk.{layer}.attn_gate.weight"]
        whole = model.model.layers[layer].linear_attn.in_proj_qkvz.weight
        draft.tensors[f"blk.{layer}.ssm_in.weight"] = whole.numpy()
    assert_same_weights(open_model(draft.write(tmp_path / "m.gguf")), str(folder), Shard(1, 2))


def test_the_keys_expansion_is_quantised_along_its_other_axis(tiny, tmp_path):
    draft = convert(*tiny("glm4_moe_lite", qk_nope_head_dim=64))
    draft.quantise(r"attn_(k_b|v_b|q_b|kv_a_mqa)", "Q8_0")
    weights = read_all(open_model(draft.write(tmp_path / "m.gguf")), Shard(1, 2))
    keys, values = (torch.from_numpy(draft.tensors[f"blk.1.attn_{kv}_b.weight"])[2:] for kv in "kv")
    assert torch.equal(weights["layers.1.latent_keys"], keys.mT.flatten(0, 1))
    assert torch.equal(weights["layers.1.latent_values"], values.flatten(0, 1))


def test_an_older_deepseek_keeps_its_expansion_whole(tiny, tmp_path):
    folder, model = tiny("deepseek_v3")
    draft = convert(folder, model)
    for number, layer in enumerate(model.model.layers):
        del draft.tensors[f"blk.{number}.attn_k_b.weight"], draft.tensors[f"blk.{number}.attn_v_b.weight"]
        draft.tensors[f"blk.{number}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.numpy()
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        draft.metadata[key] = draft.metadata.pop(f"{key}_mla")
    assert_same_weights(open_model(draft.write(tmp_path / "m.gguf")), str(folder), Shard(1, 2))
    del draft.metadata["deepseek2.expert_gating_func"]
    with pytest.raises(StartupError, match=r"expert_gating_func in .*softmax"):
        open_model(draft.write(tmp_path / "v2.gguf"))


def test_a_draft_layer_is_counted_among_the_blocks_and_left_out(tiny, tmp_path):
    folder, model = tiny("glm4_moe")
    draft = convert(folder, model)
    draft.metadata |= {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    draft.tensors |= {f"blk.3.{name}.weight": np.ones(4, "f4") for name in ("attn_norm", "nextn.enorm")}
    assert_same_weights(open_model(draft.write(tmp_path / "m.gguf")), str(folder))


def test_deepseek_v4_keeps_its_last_layer_where_a_file_states_a_draft_layer_that_it_lacks(tiny, tmp_path):
    folder, model = tiny("deepseek_v4", compress_rates=None)
    draft = as_gguf(folder, model)
    draft.metadata["deepseek4.nextn_predict_layers"] = 1
    assert open_model(draft.write(tmp_path / "lacks.gguf")).spec().num_layers == 4
    draft.metadata["deepseek4.block_count"] = 5
    assert open_model(draft.write(tmp_path / "counts.gguf")).spec().num_layers == 4
    draft.tensors |= {f"blk.4.{name}.weight": np.ones(4, "f4") for name in ("attn_norm", "nextn.eh_proj")}
    assert open_model(draft.write(tmp_path / "has.gguf")).spec().num_layers == 4


def test_glm_5_3_under_the_name_of_its_first_conversions(tiny, tmp_path):
    draft = convert(*tiny("glm5_next"))
    usual = open_model(draft.write(tmp_path / "m.gguf"))
    draft.metadata = {key.replace("glm5-next", "glm5next"): value for key, value in draft.metadata.items()}
    draft.metadata["general.architecture"] = "glm5next"
    del draft.metadata["glm5next.attention.indexer.types"]
    assert open_model(draft.write(tmp_path / "first.gguf")).spec() == usual.spec()


def test_ollamas_gpt_oss(tiny, tmp_path):
    folder, model = tiny("gpt_oss")
    draft = convert(folder, model)
    usual = open_model(draft.write(tmp_path / "m.gguf"))
    draft.metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in draft.metadata.items()}
    draft.metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    draft.metadata["tokenizer.ggml.eos_token_ids"] = [7, 8]
    del draft.metadata["gptoss.rope.scaling.type"]
    for old, new in ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_", "ffn_"):
        draft.tensors = {name.replace(old, new): values for name, values in draft.tensors.items()}
    source = open_model(draft.write(tmp_path / "sha256-0123"))
    assert source.spec() == usual.spec()
    assert source.end_tokens() == usual.end_tokens() | {7, 8}
    assert_same_weights(source, str(folder))
    for name in [name for name in draft.tensors if "ffn_gate_exps" in name]:
        pair = draft.tensors.pop(name), draft.tensors.pop(name.replace("gate", "up"))
        rows = np.stack(pair, axis=2).reshape(len(pair[0]), -1, *pair[0].shape[2:])
        draft.tensors[name.replace("gate", "gate_up")] = rows
    with pytest.raises(StartupError, match="interleaves its experts' gates and ups"):
        open_model(draft.write(tmp_path / "sha256-4567"))


def test_ollamas_gemma_4(tiny, tmp_path):
    folder, model = tiny("gemma4")
    draft = convert(folder, model)
    for name in (scales := [name for name in draft.tensors if name.endswith("down_exps.scale")]):
        draft.tensors[name.replace("down_exps.", "gate_inp.per_expert_")] = draft.tensors.pop(name)
    assert scales
    draft.tensors |= dict.fromkeys(("a.blk.0.ln1.weight", "model.vision_tower.std_bias"), np.ones(4, "f4"))
    assert_same_weights(open_model(draft.write(tmp_path / "m.gguf")), str(folder))


def test_ollamas_qwen3_5(tiny, tmp_path):
    folder, model = tiny("qwen3_5_moe")
    draft = convert(folder, model)
    draft.metadata |= {
        "qwen35moe.attention.head_count_kv": [0, 2, 0, 2],
        "qwen35moe.ssm.v_head_reordered": True,
    }
    draft.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in draft.tensors.items()}
    draft.tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), np.ones(4, "f4"))
    assert_same_weights(open_model(draft.write(tmp_path / "m.gguf")), str(folder))


def test_yarns_attention_factor_is_llama_cpps_unless_overridden(draft, tmp_path, caplog):
    """DeepSeek's Qwen3 has an attn_factor, which the converter stores as it would an attention_factor."""
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 4096}
    draft.metadata |= {f"qwen3moe.rope.scaling.{key}": value for key, value in yarn.items()}
    usual = open_model(draft.write(tmp_path / "m.gguf")).spec()
    draft.metadata["qwen3moe.rope.scaling.yarn_attn_factor"] = 0.878
    path = draft.write(tmp_path / "m.gguf")
    assert open_model(path).spec() == usual
    assert "yarn_attn_factor" in caplog.text
    overridden = open_model(path, overrides={"rope_scaling": {"attention_factor": 1.0}}).spec()
    assert overridden.layers[0][0].rope.scaling.attention_factor == 1


def test_overrides_lengthen_the_context_and_are_checked(draft, tmp_path):
    path = draft.write(tmp_path / "m.gguf")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert open_model(path, overrides={"rope_scaling": yarn}).spec().max_positions == 16_384
    with pytest.raises(StartupError, match="'rope_scale', which would have no effect"):
        open_model(path, overrides={"rope_scale": 2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"general.architecture": "glm4moelite"},
            "has the architecture 'glm4moelite', which is not supported",
        ),
        ({"general.architecture": "clip"}, "holds no language model, but 'clip'"),
        ({"general.type": "adapter"}, "holds no language model, but 'adapter'"),
        ({"prism.hadamard.block": 128}, "holds rotated weights"),
        ({"qwen3moe.block_count": 1 << 40}, "block_count in MODEL is 1099511627776, but must be"),
        ({"qwen3moe.block_count": 2}, "unexpected: 'blk.2."),
        ({"qwen3moe.expert_count": 1 << 20}, "expert_count in MODEL is 1048576, but must be"),
        ({"qwen3moe.expert_count": 7}, "'blk.0.ffn_gate_inp.weight' is [8, 64] instead of [7, 64]"),
        ({"qwen3moe.attention.head_count_kv": [2, 1, 2]}, "attention.head_count_kv in MODEL is [2, 1, 2]"),
        ({"qwen3moe.attention.causal": False}, "attention.causal in MODEL is False"),
        ({"qwen3moe.expert_weights_scale": 2.0}, "expert_weights_scale in MODEL is 2.0"),
        ({"qwen3moe.norm_top_k_prob": False}, "norm_top_k_prob in MODEL is False"),
        ({"qwen3moe.expert_gating_func": 2}, "expert_gating_func in MODEL is 2"),
        ({"qwen3moe.rope.scaling.factor": 2.0}, "RoPE scaling of type 'linear'"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_by_name(draft, tmp_path, changes, message):
    draft.metadata |= changes
    path = draft.write(tmp_path / "m.gguf")
    with pytest.raises(StartupError, match=re.escape(message.replace("MODEL", path))):
        open_model(path)


def test_missing_and_foreign_tensors_are_named(draft, tmp_path):
    draft.tensors["blk.1.attn_v.lora_a"] = draft.tensors.pop("blk.1.attn_v.weight")
    draft.tensors["output_norm.weight"] = np.ones(64, "i4")
    with pytest.raises(StartupError) as error:
        open_model(draft.write(tmp_path / "m.gguf"))
    for fault in "missing: 'blk.1.attn_v.weight'", "'blk.1.attn_v.lora_a'", "'output_norm.weight' is I32":
        assert fault in str(error.value)
