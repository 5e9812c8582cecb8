"""`--kv-cache-dtype fp8`, against transformers with the same rounding in its cache."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from tests.support.engines import Fp8Cache, full_logprobs, harsh_engine, random_prompts, reply_errors, run


def test_results_are_those_of_rounded_keys_and_values(tiny):
    (folder, oracle), (prompt,) = tiny(), random_prompts([9])
    settings = {"pool_memory": 8 << 20, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    with harsh_engine(folder, kv_cache_dtype="fp8", **settings) as engine:
        (events,) = run(engine, [prompt], full_logprobs(8))
        geometry = engine._runner.cache.pool.geometry
    config = oracle.config
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert values <= geometry.kv_bytes / geometry.kv_tokens < 2 * values

    def error(rounded_layers):
        return reply_errors(oracle, prompt, events, Fp8Cache(rounded_layers)).median()

    # A value that lies between two codes may round either way, and then shifts all that follows a little.
    assert error(range(config.num_hidden_layers)) < error([]) / 10


class ScaledCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self._scales = scales

    def update(self, keys, values, layer, *others, **named):
        rounded = (
            (part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for part, scale in zip((keys, values), self._scales[layer], strict=True)
        )
        return super().update(*rounded, layer, *others, **named)


@pytest.mark.parametrize(
    ("name", "shape"), [("{}_scale", (1,)), ("{}_scale", (2, 1, 1)), ("{0}_proj.{0}_scale", ())]
)
def test_stored_scales_apply_to_an_fp8_cache_and_to_no_other(tiny, tmp_path, name, shape):
    (source, oracle), (prompt,) = tiny(), random_prompts([9])
    folder = shutil.copytree(source, tmp_path / "model")
    # So small that the largest values saturate, which a wrong scale cannot mimic.
    scales = 0.002 + 0.004 * torch.rand(3, 2, *shape, generator=torch.Generator().manual_seed(0))
    stored = {
        f"model.layers.{layer}.self_attn.{name.format(letter)}": scales[layer, part].clone()
        for layer in range(3)
        for part, letter in enumerate("kv")
    }
    save_file(load_file(source / "model.safetensors") | stored, folder / "model.safetensors")
    # llm-compressor's config, where it quantises nothing but the cache.
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": scheme if shape else {"quant_method": "fp8"}})
    )

    def errors(kv_cache_dtype, *caches):
        settings = {"pool_memory": 8 << 20, "max_num_batched_tokens": 32, "max_num_seqs": 2}
        with harsh_engine(folder, kv_cache_dtype=kv_cache_dtype, **settings) as engine:
            (events,) = run(engine, [prompt], full_logprobs(8))
        return [reply_errors(oracle, prompt, events, cache).median() for cache in caches]

    scaled, unscaled = errors("fp8", ScaledCache(scales), Fp8Cache(range(3)))
    assert scaled < unscaled / 10
    assert errors("auto", None)[0] < 1e-3
