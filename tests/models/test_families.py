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

from rimuru.blocks.attention import Yarn
from rimuru.blocks.moe import MoEBlock
from rimuru.checkpoint.standin.specs import FLASH_NEXT
from rimuru.errors import StartupError
from rimuru.models.registry import FAMILIES, read_spec
from rimuru.models.rotary import rotary_table
from rimuru.quant.codecs.integer import Int4
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import Format
from tests.support.checkpoints import NESTED
from tests.support.specs import first
from tests.support.weights import stored_values

PUBLISHED = Path(__file__).parents[3] / "shared" / "models"
INDEXER = {key: size for key, size in FLASH_NEXT.items() if key.startswith(("indexer", "partial_rotary"))}


def spec_of(family="qwen3_moe", **config):
    return read_spec({"model_type": family, **config})


def published(name):
    path = PUBLISHED / f"{name}.json"
    if not path.is_file():
        pytest.skip("the published configs are not at hand")
    return json.loads(path.read_bytes())


def parameters(spec):
    dense = sum(math.prod(shape) for shape in spec.dense_shapes().values())
    biases = any(block.biased for block in spec.moe_blocks.values()) * (
        2 * spec.expert_width + spec.hidden_size
    )
    return dense + spec.total_experts * (spec.weights_per_expert + biases)


@pytest.mark.parametrize(
    ("name", "count", "top_k", "renormalise", "positions"),
    [
        ("Qwen1.5-MoE-A2.7B", 14_315_784_192, 4, False, 32_768),
        ("Qwen3-30B-A3B", 30_532_122_624, 8, True, 40_960),
        ("Qwen3-235B-A22B", 235_093_634_560, 8, True, 40_960),
        ("GLM-4.5-Air", 106_852_251_264, 8, True, 131_072),
        ("Mixtral-8x7B-v0.1", 46_702_792_704, 2, True, 32_768),
    ],
)
def test_published_models_have_their_published_sizes(name, count, top_k, renormalise, positions):
    spec = read_spec(published(name))
    assert parameters(spec) == count
    assert (spec.top_k, first(spec, MoEBlock).routing.renormalise, spec.max_positions) == (
        top_k,
        renormalise,
        positions,
    )
    assert (spec.dtype, first(spec).head_size, first(spec).rope.theta) == ("bfloat16", 128, 1e6)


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
    assert (spec.dtype, first(spec, MoEBlock).routing.renormalise, first(spec).rope.rotated) == (
        "bfloat16",
        True,
        rotated,
    )
    caches = spec.caches("bfloat16")
    state = caches.state_layers * (caches.ssm_bytes + caches.conv_bytes)
    assert round(state / 2**20, 1) == state_mib


def test_a_published_model_of_another_family_is_refused():
    with pytest.raises(StartupError, match="the architecture 'deepseek_v2'"):
        read_spec(published("DeepSeek-V2-Lite"))


@pytest.mark.parametrize(
    ("name", "experts", "dense"),
    [
        ("Qwen3-30B-A3B-FP8", Fp8(128), Fp8(128)),
        ("Qwen3.5-122B-A10B-FP8", Fp8(128), Fp8(128)),
        ("Qwen3-30B-A3B-GPTQ-Int4", Int4(128), Int4(128)),
        ("Qwen1.5-MoE-A2.7B-Chat-GPTQ-Int4", Int4(128), Int4(128)),
        ("gpt-oss-120b", Fp4(32), Format()),
    ],
)
def test_published_quantised_models_have_their_formats(name, experts, dense):
    spec = read_spec(published(name))
    assert (spec.expert_formats[-1].down, spec.dense_format) == (experts, dense)


CHECKED_APART = (
    "deepseek_v4",
    "gemma4",
    "nemotron_h",
    "glm4_moe_lite",
    "glm5_next",
    "deepseek_v3",
)  # in files of their own


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in CHECKED_APART])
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
    if family == "glm4_moe":  # its default would rotate 21 values
        config = {"head_dim": 128} | config
    if family == "qwen4_exp":  # it has no default indexer
        config = INDEXER | config
    theirs = AutoConfig.for_model(family + "_text" * (family in NESTED), **config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    spec = spec_of(family, **config)
    assert spec == read_spec(theirs.to_dict())
    assert parameters(spec) == stored_values(model)
    layers = model.model.layers
    assert spec.expert_layers == tuple(i for i, layer in enumerate(layers) if "Experts" in repr(layer))
    attending = {i: layer.self_attn for i, layer in enumerate(layers) if "q_proj" in repr(layer)}
    sliding = tuple(i for i in attending if family == "gpt_oss" and attending[i].sliding_window)
    assert spec.attention_layers == tuple(i for i in attending if i not in sliding)
    assert [spec.layers[i][0].window for i in sliding] == [theirs.sliding_window for _ in sliding]
    assert first(spec).scale == layers[spec.attention_layers[0]].self_attn.scaling
    rotary = model.model.rotary_emb
    assert first(spec).rope.rotated == (2 * len(rotary.inv_freq) if rotary else 0)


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
    assert first(spec).rope.scaling.attention_factor == pytest.approx(ROPE_INIT_FUNCTIONS["yarn"](theirs)[1])
    assert (
        first(spec).rope.scaling.original_positions
        == theirs.rope_parameters["original_max_position_embeddings"]
    )


def test_yarns_ramp_is_read():
    settings = QWEN_YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1}
    assert first(spec_of(rope_scaling=settings)).rope.scaling == Yarn(
        factor=4, original_positions=32_768, beta_fast=16, beta_slow=2, truncate=False, attention_factor=1
    )


def test_llama_3s_scaling_turns_each_pair_as_transformers_does():
    scaling = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {"max_position_embeddings": 131_072, "rope_theta": 5e5, "rope_scaling": scaling}
    frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.for_model("llama", **copy.deepcopy(config)))
    spec = spec_of("llama", **config)
    assert spec.max_positions == 131_072
    torch.testing.assert_close(
        rotary_table(2, *first(spec).rope)[1, 64:], frequencies.sin(), rtol=1e-6, atol=0
    )


GLM = {"model_type": "glm4_moe", "head_dim": 128}
GRANITE_4 = {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}


def test_granite_4_has_rope_only_if_it_says_so():
    assert first(spec_of(**GRANITE_4)).rope.rotated == 0
    assert first(spec_of(**GRANITE_4, position_embedding_type="rope")).rope.rotated == 128


def test_granites_multipliers():
    spec = spec_of(
        "granitemoe",
        embedding_multiplier=12,
        residual_multiplier=0.22,
        attention_multiplier=0.5,
        logits_scaling=8,
    )
    scales = (spec.embedding_scale, spec.residual.scale, first(spec).scale, spec.logit_scale)
    assert scales == (12.0, 0.22, 0.5, 0.125)


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        ({"torch_dtype": "float16"}, "dtype", "float16"),
        ({"torch_dtype": "float16", "dtype": "float32"}, "dtype", "float32"),
        ({"dtype": None}, "dtype", "bfloat16"),
        ({"rope_theta": 5, "rope_scaling": None}, "theta", 5.0),
        ({"rope_theta": 5, "rope_scaling": {"type": "default"}}, "theta", 5.0),
        ({"rope_theta": 5, "rope_parameters": {"rope_theta": 7}}, "theta", 7.0),
        ({"num_experts": 16}, "num_experts", 16),
        ({"num_local_experts": 16}, "num_experts", 16),
        ({"num_key_value_heads": None}, "kv_heads", 32),
        ({"head_dim": None, "quantization_config": None}, "head_size", 64),
    ],
)
def test_every_spelling_is_understood(config, field, value):
    spec = spec_of(**config)
    assert (
        next(getattr(part, field) for part in (first(spec).rope, first(spec), spec) if hasattr(part, field))
        == value
    )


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
        ("qwen3", {"use_sliding_window": True}, True),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 32}, False),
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
        ({"model_type": "bert"}, "'bert' .* qwen3_moe, qwen2_moe, mixtral, granitemoe"),
        ({"model_type": None}, "has no model_type: .* qwen3_moe"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, r"type 'longrope' \(rope_scaling"),
        ({"rope_scaling": {"type": "llama3", "factor": 4.0}}, "low_freq_factor .* is missing"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias .* not supported"),
        (GLM | {"n_group": 3}, "n_group .* a divisor of the experts"),
        (GLM | {"n_group": 32}, "n_group .* num_experts_per_tok in topk_group"),
        (GLM | {"topk_group": 2}, "topk_group .* from 1 to 1"),
        ({"rope_scaling": {"type": "yarn"}}, "factor .* is missing"),
        ({"rope_scaling": QWEN_YARN | {"factor": 0.5}}, "factor .* is 0.5, but must be from 1 to"),
        ({"rope_scaling": QWEN_YARN | {"factor": 1e9}}, "factor .* must be from 1 to 65535"),
        ({"model_type": "qwen3_next", "partial_rotary_factor": 0.1}, "partial_rotary_factor .* even"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "a divisor of linear_num_value_heads"),
        ({"model_type": "qwen3_next", "layer_types": ["full_attention"]}, "layer_types .* a list of 48"),
        ({"model_type": "qwen3_5_moe", "text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ({"model_type": "qwen3_5_moe", "text_config": 3}, "text_config .* an object"),
        (GRANITE_4 | {"layer_types": ["mamba", "sliding_attention"]}, "layer_types .* a list of 2"),
        (GRANITE_4 | {"layer_types": ["mamba", "mamba"]}, "at least one full_attention layer"),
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
        ({"model_type": "granitemoe", "logits_scaling": 0}, "logits_scaling .* is 0"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_by_name(config, message):
    with pytest.raises(StartupError, match=message):
        spec_of(**config)


KEYS = sorted(
    {key for family in FAMILIES.values() for key in family.DEFAULTS}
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
        needed = {
            "granitemoehybrid": GRANITE_4,
            "glm4_moe": GLM,
            "qwen4_exp": FLASH_NEXT,
            "gemma4": {"hidden_size_per_layer_input": 0},
        }
        spec = spec_of(family, **needed.get(family, {}) | config)
    except StartupError as error:
        assert "config.json" in str(error)
    else:
        assert all(size > 0 for shape in spec.dense_shapes().values() for size in shape)
        assert all(0 < block.top_k <= block.experts for block in spec.moe_blocks.values())
