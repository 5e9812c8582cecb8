import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rimuru.checkpoint.shards import valid_sizes
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.errors import StartupError
from rimuru.models.registry import read_spec
from rimuru.utils.units import KIB, MIB
from tests.models.test_families import parameters, published, spec_of
from tests.support.weights import stored_values


@pytest.mark.parametrize(
    ("release", "stand_in", "billions", "token_kib", "state_mib"),
    [
        ("3-Nano-30B-A3B-BF16", "nano-30b-a3b", 31.58, 6, 47),
        ("3.5-Lightning-30B-A3B-NVFP4", "nano-30b-a3b", 31.58, 6, 47),
        ("3-Super-120B-A12B-FP8", "super-120b-a12b", 120.67, 8, 162),
    ],
)
def test_the_stand_ins_have_the_published_blocks(release, stand_in, billions, token_kib, state_mib):
    spec = read_spec(published(f"NVIDIA-Nemotron-{release}"))
    assert spec.layers == SPECS[f"nemotron-3-{stand_in}"].layers
    caches = spec.caches("bfloat16")
    state = caches.state_layers * (caches.ssm_bytes + caches.conv_bytes)
    sizes = round(parameters(spec) / 1e9, 2), caches.token_bytes / KIB, round(state / MIB)
    assert sizes == (billions, token_kib, state_mib)


@pytest.mark.parametrize(
    "config", [{}, {"mamba_n_groups": 4, "mamba_conv_bias": False, "moe_latent_size": 512}]
)
def test_a_config_means_what_it_means_to_transformers(config):
    theirs, spec = AutoConfig.for_model("nemotron_h", **config), spec_of("nemotron_h", **config)
    assert spec == read_spec(theirs.to_dict())
    with torch.device("meta"):
        assert parameters(spec) == stored_values(AutoModelForCausalLM.from_config(theirs))


def test_ranks_take_whole_groups_of_heads_and_of_scales():
    names = "nano-30b-a3b", "super-120b-a12b", "nano-30b-a3b-nvfp4", "super-120b-a12b-nvfp4"
    sizes = [valid_sizes(SPECS[f"nemotron-3-{name}"]) for name in names]
    assert sizes == [[1, 2, 4, 8], [1, 2, 4, 8], [1, 2], [1, 2, 4]]


@pytest.mark.parametrize(
    "change",
    [
        {"mlp_bias": True},
        {"use_bias": True},
        {"residual_in_fp32": True},
        {"mlp_hidden_act": "silu"},
        {"mamba_hidden_act": "gelu"},
        {"n_shared_experts": 2},
        {"time_step_limit": [0.001, 100.0]},
        {"hybrid_override_pattern": "MEME"},
        {"hybrid_override_pattern": "M*W"},
        {"layers_block_type": ["attention", ["moe"]]},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(StartupError, match=f"{next(iter(change))} in config.json"):
        spec_of("nemotron_h", **change)
