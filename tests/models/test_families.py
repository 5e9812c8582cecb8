import copy
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rimuru.errors import StartupError
from rimuru.models.families import FAMILIES, read_spec
from rimuru.models.spec import WindowSpec, Yarn
from rimuru.quant.formats import Format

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
    biases = spec.expert_bias * (2 * spec.expert_width + spec.hidden_size)
    return dense + spec.total_experts * (3 * spec.expert_width * spec.hidden_size + biases)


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
    ("name", "count", "attention_layers", "rotated", "state_mib"),
    [
        ("Qwen3.5-35B-A3B", 34_660_610_688, range(3, 40, 4), 64, 61.4),
        ("Qwen3.5-122B-A10B", 122_111_526_912, range(3, 48, 4), 64, 146.5),
        ("Qwen3-Next-80B-A3B", 79_674_391_296, range(3, 48, 4), 64, 73.7),
        ("granite-4.0-h-tiny", 6_939_037_248, range(5, 40, 10), 0, 54.7),
    ],
)
def test_published_hybrids_have_their_published_sizes(name, count, attention_layers, rotated, state_mib):
    spec = read_spec(published(name))
    assert (parameters(spec), spec.attention_layers) == (count, tuple(attention_layers))
    assert (spec.dtype, spec.renormalise, spec.head_size - spec.unrotated) == ("bfloat16", True, rotated)
    state = len(spec.recurrent.layers) * (spec.recurrent.ssm_bytes + 2 * spec.recurrent.conv_values)
    assert round(state / 2**20, 1) == state_mib


def test_a_published_model_of_another_family_is_refused():
    with pytest.raises(StartupError, match="the architecture 'deepseek_v2'"):
        read_spec(published("DeepSeek-V2-Lite"))


@pytest.mark.parametrize(
    ("name", "experts", "dense"),
    [
        ("Qwen3-30B-A3B-FP8", Format("fp8", 128), Format("fp8", 128)),
        ("Qwen3.5-122B-A10B-FP8", Format("fp8", 128), Format("fp8", 128)),
        ("Qwen3-30B-A3B-GPTQ-Int4", Format("int4", 128), Format("int4", 128)),
        ("Qwen1.5-MoE-A2.7B-Chat-GPTQ-Int4", Format("int4", 128), Format("int4", 128)),
        ("gpt-oss-120b", Format("fp4", 32), Format()),
    ],
)
def test_published_quantised_models_have_their_formats(name, experts, dense):
    spec = read_spec(published(name))
    assert (spec.expert_format, spec.dense_format) == (experts, dense)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "num_key_value_heads": 2},
        {"num_hidden_layers": 4, "attention_bias": True, "qkv_bias": False, "tie_word_embeddings": True},
        {"num_hidden_layers": 4, "head_dim": 256, "rope_theta": 5e5, "rms_norm_eps": 1e-3},
    ],
    ids=["defaults", "plain layers", "biases", "heads"],
)
def test_a_config_means_what_it_means_to_transformers(family, config):
    if family == "granitemoehybrid":  # its default has no attention layer
        config = config | {"layer_types": ["mamba", "attention"] * (config.get("num_hidden_layers", 32) // 2)}
    theirs = AutoConfig.for_model(family.replace("qwen3_5_moe", "qwen3_5_moe_text"), **config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    spec = spec_of(family, **config)
    assert spec == read_spec(theirs.to_dict())
    assert parameters(spec) == model.num_parameters()
    layers = model.model.layers
    assert spec.expert_layers == tuple(i for i, layer in enumerate(layers) if "Experts" in repr(layer))
    attending = {i: layer.self_attn for i, layer in enumerate(layers) if "q_proj" in repr(layer)}
    sliding = tuple(i for i in attending if family == "gpt_oss" and attending[i].sliding_window)
    assert spec.attention_layers == tuple(i for i in attending if i not in sliding)
    assert spec.window == (WindowSpec(layers=sliding, tokens=theirs.sliding_window) if sliding else None)
    assert spec.attention_scale == layers[spec.attention_layers[0]].self_attn.scaling
    rotary = model.model.rotary_emb
    assert spec.head_size - spec.unrotated == (2 * len(rotary.inv_freq) if rotary else 0)


QWEN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("settings", "positions"),
    [
        (QWEN_YARN, 131_072),
        ({"type": "yarn", "factor": 2}, 81_920),
        (QWEN_YARN | {"factor": None}, 40_960),
        (QWEN_YARN | {"factor": 1.0}, 40_960),
        (QWEN_YARN | {"attention_factor": 1.5}, 131_072),
        (QWEN_YARN | {"mscale": 0.707, "mscale_all_dim": 1.0}, 131_072),
        (QWEN_YARN | {"mscale": 0.707, "mscale_all_dim": 0}, 131_072),
    ],
)
def test_yarn_lengthens_the_context_and_scales_attention_as_transformers_does(key, settings, positions):
    config = {"max_position_embeddings": 40_960, key: settings}
    theirs = AutoConfig.for_model("qwen3_moe", **copy.deepcopy(config))
    spec = spec_of(**config)
    assert spec.max_positions == positions
    assert spec.yarn.attention_factor == pytest.approx(ROPE_INIT_FUNCTIONS["yarn"](theirs)[1])
    assert spec.yarn.original_positions == theirs.rope_parameters["original_max_position_embeddings"]


def test_yarns_ramp_is_read():
    settings = QWEN_YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1}
    assert spec_of(rope_scaling=settings).yarn == Yarn(
        factor=4, original_positions=32_768, beta_fast=16, beta_slow=2, truncate=False, attention_factor=1
    )


GRANITE_4 = {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}


def test_granite_4_has_rope_only_if_it_says_so():
    assert spec_of(**GRANITE_4).unrotated == 128
    assert spec_of(**GRANITE_4, position_embedding_type="rope").unrotated == 0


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
        ({"rope_scaling": {"type": "llama3", "factor": 4.0}}, r"type 'llama3' \(rope_scaling"),
        ({"rope_scaling": {"type": "yarn"}}, "factor .* is missing"),
        ({"rope_scaling": QWEN_YARN | {"factor": 0.5}}, "factor .* is 0.5, but must be from 1 to"),
        ({"rope_scaling": QWEN_YARN | {"factor": 1e9}}, "factor .* must be from 1 to 65535"),
        ({"model_type": "qwen3_next", "partial_rotary_factor": 0.1}, "partial_rotary_factor .* even"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "a divisor of linear_num_value_heads"),
        ({"model_type": "qwen3_next", "layer_types": ["full_attention"]}, "layer_types .* a list of 48"),
        ({"model_type": "qwen3_5_moe", "text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ({"model_type": "qwen3_5_moe", "text_config": 3}, "text_config .* an object"),
        (GRANITE_4 | {"layer_types": ["mamba", "sliding_attention"]}, "layer_types .* a list of 2"),
        (GRANITE_4 | {"layer_types": ["mamba", "mamba"]}, "no attention layer"),
        (GRANITE_4 | {"mamba_proj_bias": True}, "mamba_proj_bias .* not supported"),
        (GRANITE_4 | {"time_step_limit": [0.0, 100.0]}, "time_step_limit .* not supported"),
        (GRANITE_4 | {"mamba_d_head": 32}, r"mamba_d_head .* \(64\)"),
        (GRANITE_4 | {"num_local_experts": 0}, "is a dense model"),
        (GRANITE_4 | {"position_embedding_type": "alibi"}, "'rope' or 'nope'"),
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
        "text_config",
        "time_step_limit",
        "quantization_config",
    }
)
SCALARS = st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | st.text(max_size=2)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(KEYS), SCALARS, max_size=2)


@given(st.sampled_from(list(FAMILIES)), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_config_gives_a_usable_spec_or_a_message(family, config):
    try:
        spec = spec_of(family, **(GRANITE_4 if family == GRANITE_4["model_type"] else {}) | config)
    except StartupError as error:
        assert "config.json" in str(error)
    else:
        assert all(size > 0 for shape in spec.dense_shapes().values() for size in shape)
        assert spec.expert_layers and 0 < spec.top_k <= spec.num_experts
