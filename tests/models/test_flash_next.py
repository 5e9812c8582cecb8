"""Qwen3.8-Flash-Next's config and tensors."""

import json
import math

import pytest

from rimuru.checkpoint.safetensors.layout import is_unused, plan_layout
from rimuru.checkpoint.shards import valid_sizes
from rimuru.checkpoint.source import WHOLE
from rimuru.checkpoint.standin.specs import FLASH_NEXT
from rimuru.errors import StartupError
from rimuru.models.registry import read_spec
from tests.models.test_families import PUBLISHED
from tests.support.tensor_lists import listed_tensors


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published config and list of tensors")
def test_every_published_tensor_is_accounted_for():
    spec = read_spec(json.loads((PUBLISHED / "Qwen3.8-Flash-Next.json").read_text()))
    tensors = listed_tensors(PUBLISHED / "tensors" / "Qwen3.8-Flash-Next.tsv")
    (table,) = plan_layout(spec, None, WHOLE, tensors).tables.values()
    assert (len(tensors), len(table.parts), len(table.constants)) == (1658, 128, 3)
    unused = {name.split(".")[name.startswith("model.")] for name in tensors if is_unused(name, spec)}
    assert unused == {"mtp", "visual"}
    assert spec == read_spec(FLASH_NEXT | {"dtype": "bfloat16"})


def test_it_has_its_published_hashes_and_compact_caches():
    spec = read_spec(FLASH_NEXT)
    block, caches = spec.ngram_blocks[1], spec.caches("bfloat16")
    assert block.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (block.table_rows, block.row_values) == (128 * 2_500_012, 160)
    assert (caches.token_bytes, caches.state_layers, len(caches.states)) == (
        24.75 * 1024,
        36 + 1,
        36 + 1 + 12,
    )
    assert round(sum(map(math.prod, spec.dense_shapes().values())) * 2 / 2**30, 1) == 9.2
    assert valid_sizes(spec) == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "tanh"),
        ("attn_output_gate", False),
        ("hc_count", 1),
        ("indexer_n_heads", None),
        ("indexer_kv_heads", 2),
        ("indexer_head_dim", 32),
        ("indexer_budget", 2047),
        ("ple_layer_ids", [0]),
        ("ple_layer_ids", 2),
        ("ple_embed_dim", 100),
        ("ngram_size", 1),
        ("eos_token_id", []),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(key, value):
    with pytest.raises(StartupError, match=f"^{key} in config.json"):
        read_spec(FLASH_NEXT | {key: value})
