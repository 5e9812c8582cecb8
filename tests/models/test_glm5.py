import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from rimuru.checkpoint.shards import valid_sizes
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.errors import StartupError
from rimuru.models.registry import read_spec
from rimuru.utils.units import KIB, MIB
from tests.models.test_families import parameters, published, spec_of
from tests.support.weights import stored_values


def test_the_stand_in_has_the_published_blocks():
    config = published("GLM-5.3-Flash")
    assert valid_sizes(read_spec(config))[:4] == [1, 2, 4, 8]
    spec = read_spec(config | {"quantization_config": None})
    assert spec == SPECS["glm-5.3-flash"]
    caches = spec.caches("bfloat16")
    assert round(caches.token_bytes / KIB, 1) == 11.7
    assert round(sum(place.ssm_bytes + place.conv_bytes for place in caches.states) / MIB) == 141


@pytest.mark.parametrize("config", [{}, {"linear_attn_config": {"num_heads": 8, "gate_lower_bound": -2.0}}])
def test_a_config_means_what_it_means_to_transformers(config):
    config = config | {"num_hidden_layers": 5}
    theirs = AutoConfig.for_model("glm5_next", text_config=dict(config), vision_config={"depth": 1})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(theirs)
    spec = spec_of("glm5_next_text", **config)
    assert spec == read_spec(theirs.to_dict())
    assert parameters(spec) == stored_values(model) - model.model.visual.num_parameters()


@pytest.mark.parametrize(
    "change",
    [
        {"indexer_types": ["full", "shared"] * 22 + ["full"]},
        {"index_topk_pattern": "FS"},
        {"index_topk_freq": 2},
        {"index_kpool_always_select_tail": False},
        {"index_topk": 2047},
        {"qk_rope_head_dim": 64},
        {"q_lora_rank": None},
        {"linear_lower_bound": None},
        {"linear_lower_bound": -8.0},
        {"mhc": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(StartupError, match=f"{next(iter(change))} in config.json"):
        spec_of("glm5_next", **change)
