"""`--kv-cache-dtype fp8`, against transformers with the same rounding in its cache."""

import torch
from transformers import DynamicCache

from tests.support.engines import full_logprobs, harsh_engine, logprob_table, random_prompts, run


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return super().update(*rounded, *arguments, **options)


def test_results_are_those_of_rounded_keys_and_values(tiny):
    (folder, oracle), (prompt,) = tiny(), random_prompts([9])
    settings = {"pool_memory": 8 << 20, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    with harsh_engine(folder, kv_cache_dtype="fp8", **settings) as engine:
        (events,) = run(engine, [prompt], full_logprobs(8))
        geometry = engine._runner.cache.pool.geometry
    config = oracle.config
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert values <= geometry.kv_bytes / geometry.kv_tokens < 2 * values

    def errors(cache):
        tokens = torch.tensor([prompt + [event.token for event in events[:-1]]])
        expected = oracle(tokens, past_key_values=cache).logits[0, len(prompt) - 1 :].log_softmax(-1)
        return (logprob_table(events) - expected).abs().amax(-1)

    # A value that lies between two codes may round either way, and then shifts all that follows a little.
    assert errors(RoundingCache()).median() < errors(DynamicCache()).median() / 10
