"""What a config says about quantisation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.errors import StartupError
from rimuru.models.registry import read_spec
from rimuru.quant.codecs.integer import Int4, Int8
from tests.support.quantised import Awq, Fp8, Gptq, PackQuantized, compressed_config

GPTQ, AWQ, FP8, W4A16 = Gptq().config(), Awq().config(), Fp8().config(), PackQuantized().config()
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": {"a": {"bits": 8}}}
MODELOPT = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}}


def spec_of(settings, family="qwen3_moe", key="quantization_config"):
    return read_spec({"model_type": family, key: settings})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "GPTQ", "bits": 8}, Int8(128)),
        (GPTQ | {"desc_act": True, "group_size": -1}, Int4()),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "lm_head": {"bits": 4}}}, Int4(32)),
        (GPTQ | {"bits": 4.0, "group_size": 128.0}, Int4(128)),
        ({"quant_method": "awq", "group_size": 64}, Int4(64, zeros=True)),
        (
            compressed_config("pack-quantized", num_bits=4, group_size=128, actorder="weight"),
            Int4(128),
        ),
        (W4A16 | {"sparsity_config": {"format": "dense"}, "transform_config": {}}, Int4(32)),
    ],
)
@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_scheme_gives_its_format(settings, expected, key):
    assert spec_of(settings, key=key).expert_formats[-1].down == expected


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "GGUF"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVIDIA ModelOpt's 'NVFP4_AWQ'"),
        (
            compressed_config("nvfp4-pack-quantized", type="float", num_bits=4, group_size=32),
            "NVFP4 in groups of 32",
        ),
        (AUTO_ROUND | {"bits": 2}, "2-bit AutoRound"),
        (AUTO_ROUND | {"data_type": "fp"}, "AutoRound's 4-bit 'fp'"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}}, "Quark's 'int4'"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"bits": 4}, "an unnamed method"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "mxfp4"}, "mxfp4 in a qwen3_moe model"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"group_size": 16}, "GPTQ in groups of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the 'marlin' format"),
        (GPTQ | {"is_marlin_format": True}, "GPTQ in the 'marlin' format"),
        (GPTQ | {"dynamic": {"+:.*attn.*": {"bits": 3}}}, "3-bit GPTQ"),
        (AWQ | {"version": "gemv"}, "AWQ in the 'gemv' format"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (FP8 | {"fmt": "e5m2"}, "FP8 of the type 'e5m2'"),
        (
            compressed_config("int-quantized", type="int", num_bits=8),
            "compressed-tensors in the 'int-quantized'",
        ),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "compressed-tensors' rotations"),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "AutoRound's rotations"),
        ({"quant_method": "auto-round", "spinquant_config": {"r1": True}}, "AutoRound's rotations"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "compressed-tensors' sparse"),
    ],
)
def test_another_scheme_is_refused_by_name_with_what_to_use(settings, name):
    with pytest.raises(StartupError, match=f"quantised with {name}.* use .*GPTQ, AWQ .* --quantization int8"):
        spec_of(settings)


def test_gpt_oss_takes_no_other_scheme():
    with pytest.raises(StartupError, match="gptq in a gpt_oss model"):
        spec_of(GPTQ, "gpt_oss")


SCALARS = st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text(max_size=2)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=2)


def _paths(settings):
    for key, value in settings.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *path) for path in _paths(value))


def _with(settings, path, value):
    return settings | {path[0]: _with(settings[path[0]], path[1:], value) if path[1:] else value}


@pytest.mark.parametrize(
    "settings", [GPTQ | {"dynamic": {}}, AWQ, FP8, W4A16, Fp8(compressed=True).config(), AUTO_ROUND, MODELOPT]
)
@given(data=st.data())
def test_any_setting_gives_a_format_or_a_message(settings, data):
    changed = _with(settings, data.draw(st.sampled_from(list(_paths(settings)))), data.draw(VALUES))
    try:
        assert spec_of(changed).expert_formats[-1].down.quantised
    except StartupError as error:
        assert "config.json" in str(error)
