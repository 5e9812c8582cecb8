import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from rimuru.errors import StartupError
from rimuru.models.families import FAMILIES, read_spec

PUBLISHED = Path(__file__).parents[3] / "shared" / "models"


def spec_of(family="qwen3_moe", **config):
    return read_spec({"model_type": family, **config})


def published(name):
    path = PUBLISHED / f"{name}.json"
    if not path.is_file():
        pytest.skip("the published configs are not at hand")
    return json.loads(path.read_bytes())


def parameters(spec):
    dense = sum(math.prod(shape) for shape in spec.dense_shapes().values())
    return dense + spec.total_experts * 3 * spec.expert_width * spec.hidden_size


@pytest.mark.parametrize(
    ("name", "count", "top_k", "renormalise", "positions"),
    [
        ("Qwen1.5-MoE-A2.7B", 14_315_784_192, 4, False, 32_768),
        ("Qwen3-30B-A3B", 30_532_122_624, 8, True, 40_960),
        ("Qwen3-235B-A22B", 235_093_634_560, 8, True, 40_960),
        ("Mixtral-8x7B-v0.1", 46_702_792_704, 2, True, 32_768),
    ],
)
def test_published_models_have_their_published_sizes(name, count, top_k, renormalise, positions):
    spec = read_spec(published(name))
    assert parameters(spec) == count
    assert (spec.top_k, spec.renormalise, spec.max_positions) == (top_k, renormalise, positions)
    assert (spec.dtype, spec.head_size, spec.rope_theta) == ("bfloat16", 128, 1e6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Qwen3-30B-A3B-FP8", "quantised with 'fp8'"),
        ("Qwen1.5-MoE-A2.7B-Chat-GPTQ-Int4", "quantised with 'gptq'"),
        ("DeepSeek-V2-Lite", "the architecture 'deepseek_v2'"),
    ],
)
def test_published_models_that_cannot_be_served_are_refused(name, message):
    with pytest.raises(StartupError, match=message):
        read_spec(published(name))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "num_key_value_heads": 2},
        {"num_hidden_layers": 2, "attention_bias": True, "qkv_bias": False, "tie_word_embeddings": True},
        {"num_hidden_layers": 2, "head_dim": 256, "rope_theta": 5e5, "rms_norm_eps": 1e-3},
    ],
    ids=["defaults", "plain layers", "biases", "heads"],
)
def test_a_config_means_what_it_means_to_transformers(family, config):
    theirs = AutoConfig.for_model(family, **config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    spec = spec_of(family, **config)
    assert spec == read_spec(theirs.to_dict())
    assert parameters(spec) == model.num_parameters()
    layers = model.model.layers
    assert spec.expert_layers == tuple(i for i, layer in enumerate(layers) if "Experts" in repr(layer))
    assert spec.attention_scale == layers[0].self_attn.scaling


def test_granites_multipliers():
    spec = spec_of(
        "granitemoe",
        embedding_multiplier=12,
        residual_multiplier=0.22,
        attention_multiplier=0.5,
        logits_scaling=8,
    )
    scales = (spec.embedding_scale, spec.residual_scale, spec.attention_scale, spec.logit_scale)
    assert scales == (12.0, 0.22, 0.5, 0.125)


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        ({"torch_dtype": "float16"}, "dtype", "float16"),
        ({"torch_dtype": "float16", "dtype": "float32"}, "dtype", "float32"),
        ({"dtype": None}, "dtype", "bfloat16"),
        ({"rope_theta": 5, "rope_scaling": None}, "rope_theta", 5.0),
        ({"rope_theta": 5, "rope_scaling": {"type": "default"}}, "rope_theta", 5.0),
        ({"rope_theta": 5, "rope_parameters": {"rope_theta": 7}}, "rope_theta", 7.0),
        ({"num_experts": 16}, "num_experts", 16),
        ({"num_local_experts": 16}, "num_experts", 16),
        ({"num_key_value_heads": None}, "num_kv_heads", 32),
        ({"head_dim": None, "quantization_config": None}, "head_size", 64),
    ],
)
def test_every_spelling_is_understood(config, field, value):
    assert getattr(spec_of(**config), field) == value


@pytest.mark.parametrize(
    ("family", "config", "capped"),
    [
        ("mixtral", {}, True),
        ("mixtral", {"sliding_window": None}, False),
        ("mixtral", {"sliding_window": 5000}, False),
        ("qwen3_moe", {}, False),
        ("qwen3_moe", {"use_sliding_window": True}, True),
        ("qwen2_moe", {"use_sliding_window": False, "sliding_window": 0}, False),
        ("qwen2_moe", {"use_sliding_window": True}, True),
        ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 0}, False),
        ("qwen2_moe", {"use_sliding_window": True, "layer_types": ["full_attention"] * 24}, False),
        ("granitemoe", {}, False),
    ],
)
def test_only_a_window_that_is_in_use_limits_the_context(family, config, capped, caplog):
    spec = spec_of(family, **{"max_position_embeddings": 1000, "sliding_window": 100} | config)
    assert spec.max_positions == (100 if capped else 1000)
    assert ("100 tokens instead of 1000" in caplog.text) == capped


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama"}, "'llama' .* qwen3_moe, qwen2_moe, mixtral, granitemoe"),
        ({"model_type": None}, "has no model_type: .* qwen3_moe"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with 'awq'.* unquantised release"),
        ({"quantization": {"bits": 4}}, "quantised with"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, r"RoPE scaling of type 'yarn' \(rope_scaling"),
        ({"rope_parameters": {"rope_type": "linear"}}, r"RoPE scaling of type 'linear' \(rope_parameters"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "the same for every layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor .* is 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act .* is 'gelu', but must be 'silu'"),
        ({"head_dim": 258}, "head size of 258 .* at most 256"),
        ({"hidden_size": 32 * 63}, "head size of 63 .* even"),
        ({"hidden_size": 16}, "head size of 0"),
        ({"dtype": "float8_e4m3fn"}, "dtype .* one of bfloat16, float16, float32"),
        ({"num_key_value_heads": 5}, r"a divisor of num_attention_heads \(32\)"),
        ({"num_experts": 4}, "num_experts_per_tok .* is 8, but must be a whole number from 1 to 4"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* from 1 to 512"),
        ({"num_hidden_layers": True}, "num_hidden_layers .* is True"),
        ({"vocab_size": "300"}, "vocab_size .* is '300'"),
        ({"hidden_size": None}, "hidden_size .* is missing or null"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps .* is nan"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob .* true or false"),
        ({"mlp_only_layers": [-1]}, "a list of layer numbers"),
        ({"decoder_sparse_step": 25}, "no layer with experts"),
        ({"model_type": "granitemoe", "logits_scaling": 0}, "logits_scaling .* is 0"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_by_name(config, message):
    with pytest.raises(StartupError, match=message):
        spec_of(**config)


KEYS = sorted(
    {key for family in FAMILIES.values() for key in family.defaults}
    | {
        "model_type",
        "dtype",
        "head_dim",
        "rope_scaling",
        "mlp_only_layers",
        "layer_types",
        "quantization_config",
    }
)
SCALARS = st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | st.text(max_size=2)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(KEYS), SCALARS, max_size=2)


@given(st.sampled_from(list(FAMILIES)), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_config_gives_a_usable_spec_or_a_message(family, config):
    try:
        spec = spec_of(family, **config)
    except StartupError as error:
        assert "config.json" in str(error)
    else:
        assert all(size > 0 for shape in spec.dense_shapes().values() for size in shape)
        assert spec.expert_layers and 0 < spec.top_k <= spec.num_experts
