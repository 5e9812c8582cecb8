import math

import pytest

from rimuru.checkpoint.safetensors.layout import plan_layout
from rimuru.checkpoint.shards import valid_sizes
from rimuru.checkpoint.source import WHOLE
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.registry import read_spec
from rimuru.models.schemes import read_scheme
from rimuru.utils.units import KIB
from tests.models.test_families import PUBLISHED, parameters, published, spec_of
from tests.support.tensor_lists import listed_tensors


def test_every_published_tensor_is_accounted_for():
    """In two of its layers, since all are alike."""
    config = published("MiniMax-M2.7")
    tensors = listed_tensors(PUBLISHED / "tensors" / "MiniMax-M2.7.tsv")
    assert len(tensors) == 96_103
    weights = (each for name, each in tensors.items() if not name.endswith("_scale_inv"))
    assert parameters(read_spec(config)) == sum(math.prod(each.shape) for each in weights)
    kept = {
        name: each for name, each in tensors.items() if "layers" not in name or int(name.split(".")[2]) < 2
    }
    spec = read_spec(config | {"num_hidden_layers": 2, "attn_type_list": [1, 1]})
    assert len(plan_layout(spec, read_scheme(ConfigValues(config)), WHOLE, kept).packed) == 2 * (3 * 256 + 4)


def test_the_stand_in_has_the_published_blocks():
    spec = read_spec(published("MiniMax-M2.7-NVFP4"))
    assert spec.layers == SPECS["minimax-m2.7-nvfp4"].layers
    assert (spec.layers[0][0].rope.rotated, spec.caches("bfloat16").token_bytes) == (64, 248 * KIB)
    assert valid_sizes(spec)[:4] == [1, 2, 4, 8]


@pytest.mark.parametrize(
    "change",
    [
        {"qk_norm_type": "per_head"},
        {"shared_intermediate_size": 512},
        {"scoring_func": "softmax"},
        {"attn_type_list": [0] * 62},
        {"rotary_dim": 64, "partial_rotary_factor": 0.25},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(StartupError, match=f"{next(iter(change))} in config.json"):
        spec_of("minimax_m2", **change)
