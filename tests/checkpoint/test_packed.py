"""Reading checkpoints that were published quantised."""

import json
from contextlib import closing
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint import rounding
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.quantise import with_quantization
from rimuru.checkpoint.safetensors import reader
from rimuru.checkpoint.source import Shard
from rimuru.errors import StartupError
from rimuru.quant.codecs.integer import Int4
from rimuru.quant.formats import PLAIN
from tests.support.quantised import (
    EVERYTHING,
    EXPERTS,
    PROJECTIONS,
    Awq,
    Fp8,
    Gptq,
    Mxfp4,
    PackQuantized,
    save_quantised,
)
from tests.support.weights import oracle, read_all

UP = "model.layers.0.mlp.experts.3.up_proj."
ORDERED = Gptq(ordered=True)


@pytest.fixture
def packed(tmp_path):
    """Saves a one-layer checkpoint, lets `change` edit its tensors, and gives its path."""

    def save(layout, quantised=PROJECTIONS, change=None, family="qwen3_moe", **options):
        save_quantised(family, tmp_path, layout, quantised, **{"num_hidden_layers": 1} | options)
        if change:
            tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
            change(tensors)
            save_file(tensors, tmp_path / "model.safetensors")
        return str(tmp_path)

    return save


def formats(source, name):
    with closing(source.open()) as weights:
        return [(part.format, part.rows) for part in weights.dense_parts(name, "float16")]


@pytest.mark.parametrize(
    ("family", "layout", "quantised", "options"),
    [
        ("qwen3_5_moe", Fp8((32, 32), scale_type=torch.bfloat16), PROJECTIONS, {}),
        ("qwen3_moe", Fp8((128, 128), scale_type=torch.float8_e8m0fnu), EVERYTHING, {}),
        ("qwen3_moe", Fp8((32, 32)), PROJECTIONS, {"fused": True, "moe_intermediate_size": 40}),
        ("mixtral", Fp8("tensor"), PROJECTIONS, {}),
        ("qwen3_next", Fp8((32, 32), compressed=True), PROJECTIONS + "|_proj_ba|_gate.w", {}),
        ("granitemoehybrid", Fp8("channel", compressed=True), PROJECTIONS, {}),
        ("granitemoe", Fp8("tensor", compressed=True), EXPERTS, {}),
        ("qwen2_moe", Gptq(), EVERYTHING, {}),
        ("qwen3_next", Gptq(symmetric=False, ordered=True), EVERYTHING, {}),
        ("mixtral", Gptq(bits=8, symmetric=False, ordered=True), PROJECTIONS, {}),
        ("qwen3_moe", Gptq(symmetric=False, group=-1, stored="gptq_v2"), PROJECTIONS, {}),
        ("qwen3_next", Awq(), EVERYTHING + "|_proj_ba", {}),
        ("qwen2_moe", PackQuantized(group=128), EVERYTHING + "|_gate.w", {}),
        ("qwen3_5_moe", PackQuantized(symmetric=False, ordered=True), EVERYTHING + "|_proj_[ab]", {}),
        ("granitemoe", PackQuantized(bits=8, symmetric=False, group=-1), PROJECTIONS, {}),
        ("qwen3_moe", PackQuantized(group=-1), EXPERTS, {"moe_intermediate_size": 45}),
        ("gpt_oss", Mxfp4(), EXPERTS, {"intermediate_size": 96}),
    ],
)
def test_every_weight_is_what_transformers_holds(tmp_path, monkeypatch, family, layout, quantised, options):
    monkeypatch.setattr(reader, "PIECE_VALUES", 1900)
    expected = oracle(save_quantised(family, tmp_path, layout, quantised, num_hidden_layers=2, **options))
    torch.testing.assert_close(read_all(str(tmp_path)), expected, rtol=1e-6, atol=1e-6)


def test_dense_weights_stay_quantised_where_their_tensors_are(packed):
    source, int4 = Checkpoint(packed(Gptq(), EXPERTS + "|[qk]_proj|lm_head")), Int4(32)
    assert formats(source, "layers.0.qkv") == [(int4, 192), (PLAIN, 64)]
    assert formats(source, "head") == [(int4, 300)]
    assert formats(source, "layers.0.attention_out") == formats(source, "layers.0.router") == []


def test_dense_weights_share_a_matrix_only_if_they_share_an_order(packed):
    assert [rows for _, rows in formats(Checkpoint(packed(ORDERED)), "layers.0.qkv")] == [192, 64]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("quantised", "experts"), [(EXPERTS, True), ("attn.*_proj", False)])
def test_the_spec_follows_the_tensors_names(packed, tmp_path, indexed, quantised, experts):
    path = packed(Awq(), quantised)
    if indexed:  # as before a download: an index, and no weights
        files = dict.fromkeys(load_file(tmp_path / "model.safetensors"), "part.safetensors")
        files["mtp.layers.0.self_attn.q_proj.qweight"] = "part.safetensors"
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        (tmp_path / "model.safetensors").unlink()
    spec = Checkpoint(path).spec()
    assert (spec.expert_formats[-1].down.quantised, spec.dense_format.quantised) == (experts, not experts)


def test_plain_experts_beside_quantised_attention_can_be_quantised(packed):
    source = Checkpoint(packed(Fp8(), "attn.*_proj"))
    torch.testing.assert_close(
        read_all(with_quantization(source, "int8")), read_all(source), atol=0.01, rtol=0
    )


def test_the_flag_may_repeat_the_scheme_but_not_change_it(packed):
    source = Checkpoint(packed(Gptq()))
    assert with_quantization(source, "gptq") is with_quantization(source, "gptq_marlin") is source
    with pytest.raises(StartupError, match=r"quantised already \(int4 in groups of 32\): leave the flag out"):
        with_quantization(source, "int8")


def test_scales_for_activations_are_skipped(packed):
    names = [
        UP + "input_scale",
        *(f"model.layers.0.self_attn.k_{end}" for end in ("scale", "proj.output_scale")),
    ]
    spare, expected = {name: torch.ones(()) for name in names}, read_all(packed(Fp8("tensor"), EXPERTS))
    source = Checkpoint(packed(Fp8("tensor"), EXPERTS, lambda tensors: tensors.update(spare)))
    torch.testing.assert_close(read_all(source), expected)
    assert source.spec().dense_format == PLAIN


def _set(name, value):
    return lambda tensors: tensors[name].view(-1)[-1:].fill_(value)


def _replace(name, by):
    return lambda tensors: tensors.update({name: by(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        (Gptq(), lambda tensors: tensors.pop(UP + "scales"), f"1 missing: '{UP}scales'"),
        (ORDERED, lambda tensors: tensors.pop(UP + "g_idx"), f"1 missing: '{UP}g_idx'"),
        (Awq(), _replace(UP + "qweight", torch.t), r"qweight' is \[6, 64\] instead of \[64, 6\]"),
        (Fp8(), lambda tensors: tensors.pop(UP + "weight_scale_inv"), f"'{UP}weight' is 'F8_E4M3'"),
        (Fp8(), _replace(UP + "weight", torch.Tensor.float), "other than F8_E4M3: .* is 'F32'"),
        (Fp8(), _set(UP + "weight", torch.nan), f"'{UP}weight' holds a NaN"),
        (
            Fp8(),
            _set(UP + "weight_scale_inv", torch.inf),
            "weight_scale_inv' holds a scale that is not finite",
        ),
        (Gptq(), _set(UP + "bias", 1), f"'{UP}bias' is a bias that is not zero"),
        (Gptq(), _set(UP + "qzeros", 0), f"'{UP}qzeros' holds zero points off the middle.* --hf-overrides"),
        (Gptq(), _set(UP + "g_idx", 0), f"'{UP}g_idx' does not fit"),
        (ORDERED, _set(UP + "g_idx", 99), f"'{UP}g_idx' does not fit"),
        (ORDERED, _replace(UP + "g_idx", lambda groups: 1 - groups), "different activation orders"),
    ],
)
def test_a_faulty_tensor_is_named(packed, layout, change, message):
    with pytest.raises(StartupError, match=message):
        read_all(packed(layout, change=change))


def test_an_exponent_that_means_nan_is_refused(packed):
    change = _set("model.layers.0.mlp.experts.down_proj_scales", 255)
    with pytest.raises(StartupError, match="down_proj_scales' holds a scale that is not finite"):
        read_all(packed(Mxfp4(), EXPERTS, change, "gpt_oss", intermediate_size=32, num_hidden_layers=2))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("stored", "named"), [("gptq_v2", None), ("gptq", "gptq_v2")])
def test_a_symmetric_zero_point_is_the_middle_in_either_format(tmp_path, bits, stored, named):
    """Qwen3.5's releases name no format, and store 8 where the `gptq` format has 7."""
    expected = oracle(save_quantised("qwen3_moe", tmp_path, Gptq(bits, stored=stored), num_hidden_layers=1))
    source = Checkpoint(str(tmp_path), overrides={"quantization_config": {"checkpoint_format": named}})
    torch.testing.assert_close(read_all(source), expected)


def test_zero_points_that_the_config_denies_can_be_used(packed):
    path = packed(Gptq(), change=_set(UP + "qzeros", 0))
    source = Checkpoint(path, overrides={"quantization_config": {"sym": False}})
    assert read_all(source)[0, 3, "gate_up"][-8:, 32:].mean() > 0.1  # their zero is 1, and was 8


@pytest.mark.parametrize(
    ("layout", "steps"),
    [
        (Awq(), 15),
        (ORDERED, 14),
        (Gptq(bits=8, symmetric=False), 255),
        (PackQuantized(bits=8), 254),
        (Fp8(), 16),
    ],
)
def test_experts_that_a_release_leaves_plain_are_rounded_on_request(tmp_path, monkeypatch, layout, steps):
    """Several AWQ releases of Qwen3.5 leave out the first layer."""
    model = save_quantised("qwen3_5_moe", tmp_path, layout, r"1\.mlp\.experts", num_hidden_layers=2)
    source = Checkpoint(str(tmp_path))
    code = source.spec().expert_formats[-1].down.code
    assert [formats.quantised for formats in with_quantization(source, None).spec().expert_formats] == [
        False,
        True,
    ]
    torch.testing.assert_close(read_all(source), oracle(model))
    monkeypatch.setattr(rounding, "_MOST_PLAIN_BYTES", 0)  # so the threads share the room for one expert
    with mock.patch.object(rounding.Matrix, "empty", wraps=rounding.Matrix.empty) as empty:
        found = read_all(with_quantization(source, code))
    assert empty.call_count == 2
    for key, weight in oracle(model).items():
        if isinstance(key, tuple) and key[0] == 0:
            assert 0 < (found[key] - weight).abs().max() <= 1.001 * weight.abs().max() / steps
        else:
            torch.testing.assert_close(found[key], weight)


def test_plain_experts_beside_quantised_ones_of_their_layer_load_only_if_rounded(packed):
    source = Checkpoint(packed(Gptq(), r"experts\.[1-9]"))
    for name in (None, "gptq"):
        with pytest.raises(StartupError, match=r"some routed experts unquantised.* --quantization int4 "):
            with_quantization(source, name)
    assert all(weight.isfinite().all() for weight in read_all(with_quantization(source, "int4")).values())


def test_a_plain_gate_beside_a_quantised_up_is_refused(packed):
    with pytest.raises(StartupError, match=r"experts\.0\.gate_proj.weight' is not int4 .* one format"):
        Checkpoint(packed(Gptq(), r"experts.*(up|down)_proj")).open()


@pytest.mark.parametrize(
    ("layout", "name", "scale", "options"),
    [
        (Gptq(), UP + "scales", 9000, {}),
        (Fp8(), UP + "weight_scale_inv", 200, {}),
        (
            Mxfp4(),
            "model.layers.0.mlp.experts.down_proj_scales",
            127 + 14,
            {"family": "gpt_oss", "intermediate_size": 32, "num_hidden_layers": 2},
        ),
    ],
)
def test_a_scale_that_takes_codes_beyond_float16_is_refused(packed, layout, name, scale, options):
    path = packed(layout, EXPERTS, _set(name, scale), **options)
    assert all(weight.isfinite().all() for weight in read_all(path, dtype=torch.bfloat16).values())
    with pytest.raises(StartupError, match=f"'{name}' gives a value .* use --dtype bfloat16"):
        read_all(path, dtype=torch.float16)


@pytest.mark.parametrize("layout", [Fp8(), Awq(), PackQuantized(bits=8, group=-1)])
def test_ranks_take_whole_groups(packed, layout):
    path = packed(layout, moe_intermediate_size=64)
    whole, second = read_all(path), read_all(path, Shard(1, 2))
    assert torch.equal(second[0, 5, "down"], whole[0, 5, "down"][:, 32:])
    assert torch.equal(second[0, 5, "gate_up"], whole[0, 5, "gate_up"].view(2, 64, 64)[:, 32:].flatten(0, 1))
    assert torch.equal(second["layers.0.attention_out"], whole["layers.0.attention_out"][:, 64:])


@pytest.mark.parametrize(
    ("layout", "width", "size"),
    [
        (Fp8((128, 128)), 768, 4),
        (Gptq(group=128), 1408, 2),
        (Awq(group=128), 192, 2),
        (PackQuantized(group=128, symmetric=False), 128, 4),
    ],
)
def test_a_slice_that_cuts_a_group_holds_the_same_values(packed, layout, width, size):
    """Known fault 36."""
    path = packed(layout, moe_intermediate_size=width, num_hidden_layers=1)
    whole, ranks = read_all(path), [read_all(path, Shard(rank, size)) for rank in range(size)]
    for key in ((0, 5, "down"), "layers.0.attention_out"):
        assert torch.equal(torch.cat([rank[key] for rank in ranks], dim=1), whole[key])
    halves = torch.cat([rank[0, 5, "gate_up"].view(2, -1, 64) for rank in ranks], dim=1)
    assert torch.equal(halves.flatten(0, 1), whole[0, 5, "gate_up"])


@pytest.mark.parametrize("width", [32, 160, 224])
def test_slices_of_gpt_oss_are_whole_groups_and_count_each_column_once(packed, width):
    path = packed(Mxfp4(), EXPERTS, family="gpt_oss", intermediate_size=width, num_hidden_layers=2)

    def product(weights):
        return weights[0, 5, "down"] @ weights[0, 5, "gate_up"].chunk(2)[1]

    parts = [product(read_all(path, Shard(rank, 4))) for rank in range(4)]
    torch.testing.assert_close(sum(parts), product(read_all(path)))


@pytest.mark.parametrize(
    ("layout", "width", "cause"),
    [(Fp8(), 96, "each rank 48, which is no multiple of 32"), (ORDERED, 64, "activation order")],
)
def test_ranks_that_cannot_keep_the_scales_are_refused(packed, layout, width, cause):
    with pytest.raises(StartupError, match=f"is 2, but .*{cause}.*: use one of 1$"):
        Checkpoint(packed(layout, moe_intermediate_size=width)).open(Shard(0, 2))
