"""DeepSeek-V4-Flash's config and tensors."""

import json

import pytest
from transformers import AutoConfig

from rimuru.checkpoint.safetensors.layout import is_unused, plan_layout
from rimuru.checkpoint.safetensors.packing import narrow_formats
from rimuru.checkpoint.shards import valid_sizes
from rimuru.checkpoint.source import Shard
from rimuru.checkpoint.standin.specs import V4_FLASH
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.registry import read_spec
from rimuru.models.schemes import read_scheme
from rimuru.utils.units import GIB, MIB
from tests.models.test_families import PUBLISHED
from tests.support.tensor_lists import listed_tensors


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published config and list of tensors")
def test_every_published_tensor_is_accounted_for():
    config = json.loads((PUBLISHED / "DeepSeek-V4-Flash.json").read_text())
    spec, scheme = read_spec(config), read_scheme(ConfigValues(config))
    tensors = listed_tensors(PUBLISHED / "tensors" / "DeepSeek-V4-Flash.tsv")
    layout = plan_layout(spec, scheme, Shard(7, 8), tensors)
    assert (len(tensors), len(layout.packed)) == (69_187, 43 * (256 * 3 + 8) + 21)
    assert {name.split(".")[0] for name in tensors if is_unused(name, spec)} == {"mtp"}
    assert spec == narrow_formats(spec, scheme, tensors.keys()) == read_spec(V4_FLASH)


def test_its_sizes_and_compact_caches():
    spec = read_spec(V4_FLASH)
    caches, pages = spec.caches("bfloat16"), spec.page_layouts("bfloat16")
    assert (caches.token_bytes, caches.entry_tokens, spec.rotary_values) == (6880, 128, 0)
    assert caches.state_layers * (caches.ssm_bytes + caches.conv_bytes) < 17 * MIB
    assert round(256 * sum(page.nbytes for page in pages) / GIB, 1) == 137.1
    assert valid_sizes(spec) == [1, 2, 4, 8]


def test_the_draft_layers_of_0731_and_a_config_that_transformers_saved_change_nothing():
    drafts = {"dspark_block_size": 5, "compress_ratios": V4_FLASH["compress_ratios"] + [0] * 3}
    saved = AutoConfig.for_model(**json.loads(json.dumps(V4_FLASH))).to_dict()
    assert read_spec(V4_FLASH) == read_spec(V4_FLASH | drafts) == read_spec(saved)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scoring_func", "softmax"),
        ("norm_topk_prob", False),
        ("n_shared_experts", 2),
        ("num_key_value_heads", 2),
        ("attention_bias", True),
        ("compress_ratios", [0, 4]),
        ("compress_ratios", [2] * 43),
        ("compress_ratios", [0] * 43),
        ("head_dim", 1024),
        ("o_groups", 7),
        ("index_head_dim", 32),
        ("attention_factor", 1.2),
        ("swiglu_limit", 0),
        ("expert_dtype", "int4"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(key, value):
    with pytest.raises(StartupError, match=f"^{key} in config.json"):
        read_spec(V4_FLASH | {key: value})
