import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRotaryEmbedding

from rimuru.checkpoint.standin.specs import SPECS
from rimuru.errors import StartupError
from rimuru.models.registry import read_spec
from rimuru.models.rotary import rotary_table
from rimuru.utils.units import KIB, MIB
from tests.models.test_families import parameters, published
from tests.support.weights import stored_values

PLAIN = {"hidden_size_per_layer_input": 0}
MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    "config",
    [
        {"num_hidden_layers": 12, "num_global_key_value_heads": 1},
        MOE | {"num_hidden_layers": 4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {
            "num_hidden_layers": 2,
            "attention_bias": True,
            "tie_word_embeddings": False,
            "global_head_dim": 256,
        },
    ],
)
def test_a_config_means_what_it_means_to_transformers(config):
    theirs = AutoConfig.for_model("gemma4_text", **PLAIN | config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    spec = read_spec({"model_type": "gemma4", "text_config": PLAIN | config})
    assert spec == read_spec(json.loads(theirs.to_json_string(use_diff=False)))
    assert parameters(spec) == stored_values(model)
    assert [layer[0].window for layer in spec.layers] == [
        layer.self_attn.sliding_window for layer in model.model.layers
    ]


def test_proportional_frequencies_are_transformers_own():
    config = AutoConfig.for_model("gemma4_text", **PLAIN)
    frequencies = Gemma4TextRotaryEmbedding(config).full_attention_inv_freq
    ours = rotary_table(4096, *SPECS["gemma-4-26b-a4b"].layers[-1][0].rope)
    assert not frequencies[64:].any()
    assert torch.equal(ours, frequencies[:64])


@pytest.mark.parametrize("name", ["gemma-4-26B-A4B", "Gemma-4-26B-A4B-NVFP4"])
def test_a_stand_in_has_the_published_blocks(name):
    spec = read_spec(published(name))
    assert spec.layers == SPECS[name.lower()].layers
    assert (spec.logit_cap, spec.tied_head, spec.max_positions) == (30, True, 262_144)


def test_windows_take_pages_as_they_fill():
    caches = SPECS["gemma-4-26b-a4b"].caches("bfloat16")
    taken = [
        caches.state_size.pages(n) * (caches.ssm_bytes + caches.conv_bytes) for n in (1, 160, 1024, 9999)
    ]
    assert taken == [16 * 200 * KIB, 160 * 200 * KIB, 200 * MIB, 200 * MIB]
    assert caches.token_bytes == 20 * KIB


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size_per_layer_input": 256},
        {"num_kv_shared_layers": 2},
        {"use_bidirectional_attention": "all"},
        {"hidden_activation": "silu"},
        {"global_head_dim": 1024},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2}},
        {"rope_parameters": {"rope_theta": 1e4}},
        {"per_layer_config": {"5": {"head_dim": 128}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(StartupError, match=f"{next(iter(change))} in config.json"):
        read_spec({"model_type": "gemma4"} | PLAIN | change)
