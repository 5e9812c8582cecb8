"""Folders as quantisers and trainers leave them, served as transformers serves the model that was saved."""

import re

import pytest
import torch

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.errors import StartupError
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, random_prompts, run
from tests.support.quantised import EXPERTS, PackQuantized, save_quantised

INDEX = "model.safetensors.index.json"
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def assert_served(checkpoint):
    prompts = random_prompts([7])
    with harsh_engine(checkpoint.folder, pool_memory=8 << 20, max_num_batched_tokens=32) as engine:
        events = run(engine, prompts, full_logprobs(2))
    assert oracle_errors(checkpoint.model, prompts, events).max() < 1e-3


def in_shards(checkpoint):
    checkpoint.split(lambda name: f"model-0000{1 + len(name) % 2}-of-00002.safetensors")


def test_shards_without_an_index(saved):
    in_shards(checkpoint := saved())
    (checkpoint.folder / INDEX).unlink()
    for name in ("consolidated", "adapter_model", "._model-00001-of-00002"):
        (checkpoint.folder / f"{name}.safetensors").write_text("never read")
    assert_served(checkpoint)
    (checkpoint.folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartupError, match=r"\d+ missing: "):
        Checkpoint(checkpoint.path).open()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_experts_as_llm_compressor_names_them(saved, family):
    checkpoint, tensors = saved(family, fused=True), {}
    for name, tensor in checkpoint.tensors().items():
        name = name.replace(".mlp.", ".block_sparse_moe.")
        if not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            tensors[name] = tensor
            continue
        kinds = stack[2].split("_")
        for index, expert in enumerate(tensor):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                tensors[f"{stack[1]}.{index}.{kind}_proj.weight"] = matrix.clone()
    assert "model.layers.0.block_sparse_moe.experts.7.up_proj.weight" in tensors
    checkpoint.store(tensors)
    assert_served(checkpoint)


def test_quantised_experts_as_llm_compressor_names_them(saved):
    checkpoint = saved("mixtral")
    checkpoint.model = save_quantised(
        "mixtral", checkpoint.folder, PackQuantized(), EXPERTS, intermediate_size=96
    )
    matrices = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    tensors = {re.sub(r"w\d", lambda old: matrices[old[0]], n): t for n, t in checkpoint.tensors().items()}
    assert "model.layers.0.block_sparse_moe.experts.7.up_proj.weight_packed" in tensors
    checkpoint.store(tensors)
    assert_served(checkpoint)


def test_plain_tensors_under_a_leftover_bitsandbytes_config(saved):
    checkpoint = saved()
    checkpoint.edit("config.json", quantization_config=BITSANDBYTES)
    assert_served(checkpoint)


@pytest.mark.parametrize("mark", ["weight.absmax", "SCB", "weight.quant_state.bitsandbytes__nf4"])
def test_tensors_that_bitsandbytes_did_quantise_are_refused(saved, mark):
    checkpoint = saved()
    checkpoint.edit("config.json", quantization_config=BITSANDBYTES)
    checkpoint.store(checkpoint.tensors() | {f"model.layers.0.self_attn.q_proj.{mark}": torch.ones(4)})
    with pytest.raises(StartupError, match="quantised with bitsandbytes"):
        Checkpoint(checkpoint.path)


@pytest.mark.parametrize("sharded", [False, True])
def test_names_from_a_wrapped_model(saved, sharded):
    checkpoint = saved()

    def wrapped(name):
        return "_orig_mod." + re.sub(r"layers\.\d\.", r"\g<0>_checkpoint_wrapped_module.", name)

    checkpoint.store({wrapped(name): tensor for name, tensor in checkpoint.tensors().items()})
    if sharded:
        in_shards(checkpoint)
    assert_served(checkpoint)


def test_a_head_of_its_own_that_the_config_calls_tied(saved):
    checkpoint = saved()
    checkpoint.edit("config.json", tie_word_embeddings=True)
    assert_served(checkpoint)
