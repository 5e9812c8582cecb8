"""Native threads make the same page of an expert in its checkpoint as the loader does."""

import math
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import WHOLE, Shard
from rimuru.engine.disk_tier import _pieces
from rimuru.engine.runner.loading import read_page
from rimuru.errors import EngineError
from rimuru.experts.disk.store import DiskStore
from rimuru.experts.layout import ExpertLayout
from tests.support import deepseek_v4
from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import convert
from tests.support.gguf_mixes import MIXED, WIDE, store_random
from tests.support.lanes import needs_native
from tests.support.quantised import EXPERTS, Awq, Fp8, Gptq, Mxfp4, Nvfp4, PackQuantized, save_quantised

pytestmark = needs_native

ONE_LAYER = {"num_hidden_layers": 1}


def same_pages(path, shard=WHOLE, dtype="bfloat16"):
    """`None` if the checkpoint has no pieces."""
    source = open_model(str(path))
    spec, ranks = slice_spec(source.spec(), shard.size), SimpleNamespace(leads=shard.rank == 0)
    layout = ExpertLayout(pages=spec.page_layouts(dtype), per_layer=spec.num_experts, top_k=spec.top_k)
    with ExitStack() as resources:
        weights = resources.enter_context(closing(source.open(shard)))
        weights.files.read_directly()
        if (pieces := _pieces(weights, spec, layout, ranks)) is None:
            return None
        store = DiskStore(layout, layout.total, [2] * len(layout.classes))  # so every page is used again
        store.start(torch.device("cpu"), resources)
        store.read_pieces(pieces, weights.files.described(), "restart")
        for expert in range(layout.total):
            store.ask(np.array([expert]))
            store.wait()
            wanted = torch.zeros(layout.page_bytes(expert), dtype=torch.uint8)
            read_page(weights, spec, layout, ranks, expert, wanted)
            assert torch.equal(store.page(expert), wanted), expert
        return store.bytes_read / sum(map(layout.page_bytes, range(layout.total)))


@pytest.mark.parametrize(
    ("layout", "width"),
    [
        (Fp8((32, 32)), 192),
        (Fp8("channel", compressed=True), 96),
        (Fp8("tensor", compressed=True), 96),
        (Nvfp4(), 192),
        (Nvfp4(compressed=True), 64),
        (PackQuantized(), 256),
        (PackQuantized(bits=8, group=-1), 96),
    ],
    ids=["fp8", "fp8 by row", "fp8 whole", "nvfp4", "nvfp4 inverted", "int4", "int8"],
)
def test_quantised_safetensors(tmp_path, layout, width):
    save_quantised("qwen3_moe", tmp_path, layout, EXPERTS, moe_intermediate_size=width, **ONE_LAYER)
    assert all(same_pages(tmp_path, shard, "float32") for shard in (WHOLE, Shard(1, 2)))


def test_rows_that_take_turns_are_read_once_and_a_ranks_overlap_is_muted(tmp_path):
    sizes = {"intermediate_size": 480, "hidden_size": 1280, "num_hidden_layers": 2, "num_local_experts": 4}
    save_quantised("gpt_oss", tmp_path, Mxfp4(), EXPERTS, **sizes)
    assert same_pages(tmp_path, dtype="float32") < 1.1
    assert same_pages(tmp_path, Shard(1, 2), "float32")


@pytest.mark.parametrize("fused", [False, True])
def test_plain_safetensors(tmp_path, fused):
    save_tiny("qwen3_moe", tmp_path, dtype="bfloat16", fused=fused, **ONE_LAYER)
    assert same_pages(tmp_path) and same_pages(tmp_path, Shard(1, 2), "float32")
    assert same_pages(tmp_path, dtype="float16") is None


@pytest.mark.parametrize("layout", [Gptq(), Awq(), PackQuantized(symmetric=False)])
def test_what_needs_the_loaders_checks_has_no_pieces(tmp_path, layout):
    save_quantised("qwen3_moe", tmp_path, layout, EXPERTS, **ONE_LAYER)
    assert same_pages(tmp_path, dtype="float32") is None


@pytest.mark.parametrize(
    "kinds", [MIXED, {"down_exps": "IQ3_S", "exps": "MXFP4"}, {"down_exps": "NVFP4", "exps": "Q8_0"}, {}]
)
def test_gguf(tiny, tmp_path, kinds):
    store_random(draft := convert(*tiny("qwen3_moe", **WIDE)), kinds)
    path = draft.write(tmp_path / "m.gguf")
    assert all(same_pages(path, shard, "float32") for shard in (WHOLE, Shard(2, 4)))


@pytest.mark.parametrize("experts", ["mxfp4", "nvfp4"])
def test_deepseek_v4_as_released(tmp_path, experts):
    deepseek_v4.save_release(tmp_path, experts, num_hidden_layers=2, moe_intermediate_size=64)
    assert all(same_pages(tmp_path, shard) for shard in (WHOLE, Shard(1, 2)))


def test_experts_without_a_gate_in_a_latent(tiny, tmp_path):
    shapes = {"hybrid_override_pattern": "*E", "moe_intermediate_size": 192}
    save_quantised("nemotron_h", tmp_path, Nvfp4(), EXPERTS, **shapes)
    draft = convert(*(plain := tiny("nemotron_h", **shapes)))
    draft.quantise("up_exps", "Q5_0")
    draft.quantise("down_exps", "Q8_0")
    for path in (tmp_path, plain[0], draft.write(tmp_path / "m.gguf")):
        assert all(same_pages(path, shard, "float32") for shard in (WHOLE, Shard(1, 2)))


@pytest.mark.parametrize(
    ("layout", "suffix", "value"),
    [
        (Fp8((32, 32)), "weight", math.nan),
        (Fp8((32, 32)), "weight_scale_inv", math.nan),
        (Fp8((32, 32), scale_type=torch.bfloat16), "weight_scale_inv", -math.inf),
        (Fp8("tensor", compressed=True), "weight_scale", math.inf),
        (Nvfp4(), "weight_scale", math.nan),
        (Nvfp4(), "weight_scale_2", math.inf),
        (Nvfp4(compressed=True), "weight_global_scale", 0),
    ],
)
def test_what_is_not_a_number_is_refused_as_it_is_read(tmp_path, layout, suffix, value):
    save_quantised("qwen3_moe", tmp_path, layout, EXPERTS, moe_intermediate_size=64, **ONE_LAYER)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"model.layers.0.mlp.experts.3.up_proj.{suffix}"].view(-1)[-1] = value
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(
        EngineError, match=r"model\.safetensors holds a weight or a scale that is not a number"
    ):
        same_pages(tmp_path)
