import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rimuru.checkpoint.safetensors.layout import is_unused, plan_layout
from rimuru.checkpoint.shards import slice_spec, valid_sizes
from rimuru.checkpoint.source import WHOLE
from rimuru.checkpoint.standin.source import StandIn
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Expert
from rimuru.models.registry import read_spec
from rimuru.models.rotary import rotary_table
from rimuru.utils.units import KIB
from tests.models.test_families import PUBLISHED, parameters, published, spec_of
from tests.support.tensor_lists import listed_tensors
from tests.support.weights import stored_values


def test_every_published_tensor_of_glm_is_accounted_for():
    spec = read_spec(published("GLM-4.7-Flash"))
    tensors = listed_tensors(PUBLISHED / "tensors" / "GLM-4.7-Flash.tsv")
    assert len(tensors) == 9703
    plan_layout(spec, None, WHOLE, tensors)
    unused = {name for name in tensors if is_unused(name, spec)}
    assert all(name.startswith("model.layers.47.") for name in unused)
    assert parameters(spec) == sum(math.prod(tensors[name].shape) for name in tensors.keys() - unused)


@pytest.mark.parametrize(
    ("name", "token_kib", "ranks"), [("GLM-4.7-Flash", 52.9, [1, 2, 4]), ("DeepSeek-V3", 68.6, [1, 2, 4, 8])]
)
def test_the_stand_ins_have_the_published_blocks(name, token_kib, ranks):
    config = published(name)
    assert valid_sizes(read_spec(config))[:4] == ranks
    spec = read_spec(config | {"quantization_config": None})
    assert spec == SPECS[name.lower()]
    assert round(slice_spec(spec, 2).caches("bfloat16").token_bytes / KIB, 1) == token_kib


def test_a_stand_ins_last_expert_is_made_behind_dense_layers():
    source = StandIn("standin:glm-4.7-flash:2")
    (layout,) = source.spec().page_layouts("bfloat16")
    expert = Expert.at(torch.zeros(layout.nbytes, dtype=torch.uint8), layout)
    source.open().read_expert(1, 63, expert)
    assert expert.gate_up.values.all()


YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 0.7}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("glm4_moe_lite", {}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"] * 2, "rope_scaling": YARN}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_scaling": YARN | {"mscale_all_dim": 1.0}}),
    ],
)
def test_a_config_means_what_it_means_to_transformers(family, config):
    spec = spec_of(family, num_hidden_layers=4, **config)
    theirs = AutoConfig.for_model(family, num_hidden_layers=4, **config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    assert spec == read_spec(theirs.to_dict())
    assert parameters(spec) == stored_values(model)
    assert spec.expert_layers == tuple(
        i for i, each in enumerate(model.model.layers) if "Experts" in repr(each)
    )
    ours, attention = spec.layers[0][0], model.model.layers[0].self_attn
    assert (ours.scale, ours.norm_eps) == pytest.approx(
        (attention.scaling, attention.kv_a_layernorm.variance_epsilon)
    )
    cos, sin = type(model.model.rotary_emb)(theirs)(torch.zeros(1), torch.arange(50)[None])
    torch.testing.assert_close(rotary_table(50, *ours.rope), torch.cat((cos[0, :, :32], sin[0, :, :32]), 1))


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"attention_bias": True},
        {"kv_lora_rank": 1024},
        {"qk_rope_head_dim": 33},
        {"partial_rotary_factor": 0.5},
        {"mlp_layer_types": ["sparse"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(StartupError, match=f"{next(iter(change))} in config.json"):
        spec_of("deepseek_v3", **change)
