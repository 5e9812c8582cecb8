"""`--kv-cache-dtype fp8`, against transformers with the same rounding in its cache."""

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
