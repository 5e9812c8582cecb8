"""FP4 in safetensors, AutoRound, and releases that mix schemes."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.write_standin import modelopt
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.quantise import with_quantization
from rimuru.checkpoint.source import Shard
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.registry import read_spec
from rimuru.models.schemes import read_scheme
from tests.support.quantised import (
    EVERYTHING,
    EXPERTS,
    PROJECTIONS,
    Awq,
    Fp8,
    Gptq,
    Mixed,
    Nvfp4,
    PackQuantized,
    QuarkMxfp4,
    save_quantised,
)
from tests.support.weights import oracle, read_all

PUBLISHED = Path(__file__).parents[3] / "shared" / "models" / "Qwen3.6-35B-A3B-NVFP4.json"
SIZES = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 2, "num_hidden_layers": 2}
UP = "model.layers.0.mlp.experts.1.up_proj.weight"
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}


def compressed(*groups):
    """Each group is a layout, its targets, and a pattern for the same."""
    settings = {}
    for layout, targets, _ in groups:
        own = layout.config()
        group = own["config_groups"]["group_0"] | {"format": own["format"], "targets": targets}
        settings[f"group_{len(settings)}"] = group
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": settings}
    return Mixed(config, {pattern: layout for layout, _, pattern in reversed(groups)})


MODELOPT = Mixed(
    {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
            "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            "mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES"},
        },
    },
    {r"[qk]_proj|layers\.1.*experts": Fp8("tensor"), "": Nvfp4()},
)
CASES = {
    "modelopt-nvfp4": (Nvfp4(), EVERYTHING, ["NVFP4"] * 2),
    "compressed-nvfp4": (Nvfp4(compressed=True), EVERYTHING, ["NVFP4"] * 2),
    "quark": (QuarkMxfp4(), PROJECTIONS, ["fp4 in groups of 32"] * 2),
    "modelopt-mixed": (MODELOPT, EVERYTHING, ["NVFP4", "fp8"]),
    "compressed-mixed": (
        compressed(
            (Nvfp4(compressed=True), ["Linear"], ""),
            (Fp8("channel", compressed=True), ["re:.*attn.*"], "attn"),
            (Fp8(compressed=True), ["model.layers.1.self_attn.o_proj"], r"1\.self_attn\.o"),
            (PackQuantized(), [r"re:.*layers\.1\..*down_proj$"], r"layers\.1.*down"),
            (PackQuantized(bits=8), ["re:.*v_proj"], "v_proj"),
        ),
        PROJECTIONS,
        ["NVFP4", "NVFP4 and int4 in groups of 32"],
    ),
    "gptq-dynamic": (
        Mixed(
            Gptq().config() | {"dynamic": {r"+:.*layers\.1\.": {"bits": 8}}},
            {r"layers\.1": Gptq(8), "": Gptq()},
        ),
        PROJECTIONS,
        ["int4 in groups of 32", "int8 in groups of 32"],
    ),
    "auto-round": (
        Mixed(
            AUTO_ROUND
            | {
                "sym": False,
                "extra_config": {
                    "model.language_model.layers.0.self_attn.k_proj": {"bits": 8},
                    r"layers\.1\.mlp\.experts.*": {"group_size": 64, "sym": True},
                    "model.layers.0.mlp.gate": {"bits": 16, "data_type": "float"},
                },
            },
            {
                r"0\.self_attn\.k": Gptq(8, symmetric=False),
                r"layers\.1\.mlp": Gptq(group=64),
                "": Gptq(symmetric=False),
            },
        ),
        PROJECTIONS,
        ["int4 in groups of 32", "int4 in groups of 64"],
    ),
    "auto-round-awq": (
        Mixed(AUTO_ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"}, {"": Awq()}),
        EXPERTS,
        ["int4 in groups of 32"] * 2,
    ),
}


def save(folder, layout, quantised=EXPERTS, **options):
    return oracle(save_quantised("qwen3_moe", folder, layout, quantised, **SIZES | options))


@pytest.mark.parametrize("case", CASES)
def test_each_matrix_is_read_in_its_own_scheme(tmp_path, case):
    layout, quantised, formats = CASES[case]
    expected = save(tmp_path, layout, quantised)
    assert [str(own) for own in Checkpoint(str(tmp_path)).spec().expert_formats] == formats
    torch.testing.assert_close(read_all(str(tmp_path)), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("nemotron_h", {r"mixer\.(in|k)_proj": Fp8("tensor"), r"experts|mixer\.(out|q)_proj": Nvfp4()}),
        ("deepseek_v3", {r"q_a_proj|o_proj": Fp8("tensor"), "experts": Nvfp4()}),
    ],
)
def test_a_plan_counts_each_projection_in_its_own_format(tmp_path, family, layouts):
    save_quantised(family, tmp_path, Mixed(MODELOPT.settings, layouts), rf"({'|'.join(layouts)}).*weight")
    checkpoint = Checkpoint(str(tmp_path))
    spec = checkpoint.spec()
    with closing(checkpoint.open()) as weights:
        for name, planned in spec.dense_bytes("float32").items():
            held = sum(part.nbytes for part in weights.dense_parts(name, "float32"))
            assert planned == pytest.approx(held or 4 * spec.weights[name].size, rel=0.05), name


def test_a_plan_counts_a_projection_whose_last_group_is_short(tmp_path):
    layout = compressed(
        (Nvfp4(compressed=True), ["Linear"], ""), (Fp8(compressed=True), ["re:.*down"], "down")
    )
    save_quantised("llama", tmp_path, layout, intermediate_size=72)
    checkpoint, name = Checkpoint(str(tmp_path)), "layers.0.mlp_down"
    with closing(checkpoint.open()) as weights:
        assert (
            checkpoint.spec().dense_bytes("float32")[name] == weights.dense_parts(name, "float32")[0].nbytes
        )


@pytest.mark.parametrize("algorithm", ["MXFP8", "FP8"])
def test_the_scheme_of_a_draft_layer_after_the_models_own_refuses_nothing(algorithm):
    modules = {
        f"model.language_model.layers.{layer}.mlp.experts": {"quant_algo": own}
        for layer, own in ((45, algorithm), (44, "NVFP4"))
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": modules}
    config = {"model_type": "glm5_next", "num_hidden_layers": 45, "quantization_config": settings}
    assert str(read_spec(config).expert_formats[-1]) == "NVFP4"
    drafting = [own.packing for name, own in read_scheme(ConfigValues(config)).by_module if ".45." in name]
    assert drafting == ["fp8"] * (algorithm == "FP8")
    modules["model.layers.3.mlp.experts"] = {"quant_algo": "MXFP8"}
    with pytest.raises(StartupError, match="ModelOpt's 'MXFP8'"):
        read_spec(config)


def test_stacked_experts_have_a_global_scale_each(tmp_path):
    expected = save(tmp_path, Nvfp4(), fused=True)
    torch.testing.assert_close(read_all(str(tmp_path)), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_takes_its_columns_of_nvfp4(tmp_path, rank):
    save(tmp_path, Nvfp4())
    whole, part = read_all(str(tmp_path)), read_all(str(tmp_path), shard=Shard(rank, 2))
    downs = [name for name in whole if part[name].shape == (64, 32) and "down" in str(name)]
    assert len(downs) == 4
    for name in downs:
        assert torch.equal(part[name], whole[name].chunk(2, dim=1)[rank])


def test_older_releases_state_the_scheme_in_a_file_of_its_own(tmp_path):
    expected = save(tmp_path, Nvfp4())
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    torch.testing.assert_close(read_all(str(tmp_path)), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("suffix", "value", "cause"),
    [("_scale", torch.nan, "negative or not finite"), ("_global_scale", 0.0, "not finite")],
)
def test_a_broken_scale_is_named(tmp_path, suffix, value, cause):
    save(tmp_path, Nvfp4(compressed=True))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors[UP + suffix].fill_(value)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"{UP}{suffix}.* {cause}"):
        read_all(str(tmp_path))


def test_gate_and_up_in_different_formats_are_refused(tmp_path):
    save(tmp_path, Mixed(MODELOPT.settings, {"up_proj": Fp8("tensor"), "": Nvfp4()}))
    with pytest.raises(StartupError, match="layer 0 has experts in NVFP4 and fp8"):
        Checkpoint(str(tmp_path))


def test_a_broken_pattern_is_named(tmp_path):
    save(tmp_path, Mixed(Gptq().config() | {"dynamic": {"(": {"bits": 8}}}, {"": Gptq()}))
    with pytest.raises(StartupError, match=r"the pattern '\(', which cannot be matched"):
        Checkpoint(str(tmp_path))


def test_plain_experts_beside_nvfp4_are_refused_without_a_rounding_that_does_not_exist(tmp_path):
    save(tmp_path, Nvfp4(), r"experts\.0\.")
    with pytest.raises(StartupError, match="one format: use a release"):
        with_quantization(Checkpoint(str(tmp_path)), None)


@pytest.mark.parametrize("flag", ["int4", "int8"])
def test_the_flag_never_rounds_one_layers_codes_to_anothers(tmp_path, flag):
    save(tmp_path, *CASES["gptq-dynamic"][:2])
    with pytest.raises(StartupError, match=r"quantised already \(int4 in groups of 32, int8 in"):
        with_quantization(Checkpoint(str(tmp_path)), flag)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the release's config.json")
def test_the_stand_in_has_the_mix_of_nvidias_release():
    config = json.loads(PUBLISHED.read_text())
    published, standin = read_spec(config), SPECS["qwen3.6-35b-a3b-nvfp4"]
    assert (published.weights, published.expert_formats) == (standin.weights, standin.expert_formats)
    modules = config["quantization_config"]["quantized_layers"]
    theirs = {name.replace("language_model.", ""): scheme for name, scheme in modules.items()}
    assert modelopt.settings(standin)["quantized_layers"] == theirs
