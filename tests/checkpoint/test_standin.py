import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from rimuru.blocks.recurrent import RecurrentBlock
from rimuru.checkpoint.json_files import read_object
from rimuru.checkpoint.standin.source import StandIn
from rimuru.checkpoint.standin.weights import StandInWeights
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Expert
from rimuru.kernels.reference.codecs import dequantised
from rimuru.models.config_values import text_config
from rimuru.models.registry import read_spec
from rimuru.models.towers import with_tower
from tests.support.specs import layers_with

CONFIGS = Path(__file__).parents[3] / "shared" / "models"
TINY = StandIn("standin:tiny")


def dense(weights, spec, name, dtype=torch.bfloat16, device="cpu"):
    weights.read_dense(
        name, out := torch.full(spec.dense_shapes()[name], math.nan, dtype=dtype, device=device)
    )
    return out


def expert(weights, spec, layer, index, dtype=torch.bfloat16, device="cpu"):
    layout = spec.page_layouts(str(dtype).removeprefix("torch."))[0]
    out = Expert.at(torch.full((layout.nbytes,), 0xFF, dtype=torch.uint8, device=device), layout)
    weights.read_expert(layer, index, out)
    return [dequantised(out.gate_up), dequantised(out.down)]


@pytest.mark.parametrize(
    "model", ["Qwen3-30B-A3B", "Qwen1.5-MoE-A2.7B", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B"]
)
def test_shapes_are_the_published_models(model):
    if not CONFIGS.is_dir():
        pytest.skip("needs the published configs")
    config = read_object(CONFIGS / f"{model}.json")
    assert StandIn(f"standin:{model}").spec() == with_tower(read_spec(config), text_config(config), {})


def test_a_suffix_sets_the_layers_and_survives_pickling():
    spec = pickle.loads(pickle.dumps(StandIn("standin:qwen3-30b-a3b:12"))).spec()
    assert (spec.num_layers, spec.total_experts) == (12, 12 * 128)


def test_a_shortened_hybrid_keeps_its_pattern_and_an_attention_layer():
    spec = StandIn("standin:qwen3.5-35b-a3b:10").spec()
    assert (layers_with(spec, RecurrentBlock), spec.attention_layers) == ((0, 1, 2, 4, 5, 6, 8, 9), (3, 7))
    with pytest.raises(StartupError, match="from 4 to 40"):
        StandIn("standin:qwen3.5-35b-a3b:3")


@pytest.mark.parametrize("name", ["", "huge", "tiny:", "tiny:0", "tiny:5", "tiny:-1", "tiny:2:2"])
def test_a_bad_name_is_refused_with_the_choices(name):
    with pytest.raises(StartupError, match=r"use one of standin:|from 1 to 4"):
        StandIn(f"standin:{name}")


def test_nothing_but_opening_imports_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = (
        "import sys, rimuru.bench.suite; from rimuru.checkpoint.standin.source import StandIn; "
        "StandIn('standin:tiny').tokenizer_folder(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_tokenizer_is_written_once_however_many_ask(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: TINY.tokenizer_folder(), range(4)))
    assert list(folder.parent.iterdir()) == [folder]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.decode([0, 123, 8191], skip_special_tokens=True) == "t0 t123 t8191"
    chat = [{"role": "system", "content": "hello t5"}, {"role": "user", "content": "t6"}]
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == [0, 5, 6]


def test_an_unwritable_cache_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(StartupError, match="XDG_CACHE_HOME"):
        TINY.tokenizer_folder()


def test_every_token_is_followed_by_the_next_by_a_wide_margin():
    spec, weights = TINY.spec(), TINY.open()
    embedding, head = (dense(weights, spec, name).float() for name in ("embedding", "head"))
    best = (embedding @ head.T).topk(2)
    assert best.indices[:, 0].tolist() == [*range(1, spec.vocab_size), 0]
    assert (best.values[:, 1] / best.values[:, 0]).max() < 0.6


def test_the_embedding_follows_the_recipe():
    embedding = dense(TINY.open(), TINY.spec(), "embedding", torch.float32)
    assert embedding[:, :128].abs().eq(1).all()
    assert embedding[:, -1].eq(1).all()
    topic = embedding[:, 128:-1]
    for lag, covariance in {0: 1, 1: 0.5 * math.exp(-1 / 150), 150: 0.5 / math.e}.items():
        assert (topic * topic.roll(lag, 0)).mean().item() == pytest.approx(covariance, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_expert_has_its_own_values_and_none_is_zero_or_subnormal(dtype):
    spec, weights = TINY.spec(), TINY.open()
    with ThreadPoolExecutor(4) as pool:
        pairs = list(pool.map(lambda n: expert(weights, spec, *divmod(n, 16), dtype), range(64)))
    for matrices in zip(*pairs, strict=True):
        values = torch.stack(matrices).flatten(1).float()
        assert values.abs().min() >= torch.finfo(dtype).smallest_normal
        assert (torch.corrcoef(values) - torch.eye(64)).abs().max() < 0.05


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_do_not_depend_on_the_order_or_the_device(device):
    spec, first, second = TINY.spec(), TINY.open(), TINY.open()
    found = {name: dense(first, spec, name, device=device).cpu() for name in spec.dense_shapes()}
    for name in reversed(found):
        assert torch.equal(found[name], dense(second, spec, name))
    for got, right in zip(
        expert(first, spec, 3, 15, device=device), expert(second, spec, 3, 15), strict=True
    ):
        assert torch.equal(got.cpu(), right)
    first.close()


@pytest.mark.parametrize(
    "name", ["standin:qwen3-30b-a3b", "standin:qwen1.5-moe-a2.7b", "standin:qwen3.5-35b-a3b"]
)
def test_all_layers_together_change_the_residual_by_under_five_percent(name):
    """At the worst: a first token, whose attention averages nothing, with one expert at full weight."""
    spec = replace(StandIn(name).spec(), vocab_size=8)
    weights = StandInWeights(spec)

    def read(name):
        return dense(weights, spec, name, torch.float32)

    def mlp(gate_up, down):
        gate, up = (state @ gate_up.T).chunk(2, dim=1)
        return (torch.nn.functional.silu(gate) * up) @ down.T

    def attention(layer):
        block = spec.layers[layer][0]
        first = (block.heads + block.kv_heads) * block.head_size
        values = state @ read(f"layers.{layer}.qkv")[first:][: block.kv_heads * block.head_size].T
        heads = values.view(8, block.kv_heads, -1).repeat_interleave(block.heads // block.kv_heads, 1)
        return heads.flatten(1) @ read(f"layers.{layer}.attention_out").T

    def recurrent(layer):
        """Whatever the state holds, the norm leaves values of size one to the gate."""
        first, width = (
            spec.weights[f"layers.{layer}.conv"].shape[0],
            spec.weights[f"layers.{layer}.recurrent_out"].shape[1],
        )
        values, gate = (state @ read(f"layers.{layer}.recurrent_in")[first - width : first + width].T).chunk(
            2, 1
        )
        return (values.sign() * torch.nn.functional.silu(gate)) @ read(f"layers.{layer}.recurrent_out").T

    state = start = read("embedding")
    for layer in range(spec.num_layers):
        state = state + (attention if layer in spec.attention_layers else recurrent)(layer)
        state = state + mlp(*expert(weights, spec, layer, 0, torch.float32))
        if spec.moe_blocks[layer].shared:
            state = state + mlp(read(f"layers.{layer}.mlp_gate_up"), read(f"layers.{layer}.mlp_down"))
    change = (state - start).norm(dim=1) / start.norm(dim=1)
    assert 0.001 < change.min() <= change.max() < 0.05
