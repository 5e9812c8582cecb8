"""A request that is paused for a slow client goes on as if it never was."""

import pytest

from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts


@pytest.mark.parametrize(("family", "tier"), [("qwen3_moe", 0), ("qwen3_5_moe", 0.01)])
def test_a_paused_request_holds_no_pages_and_resumes_exactly(tiny, family, tier):
    folder, oracle = tiny(family)
    prompts, replies = random_prompts([9, 20]), [[], []]
    settings = {"pool_memory": pool_memory(folder, 200), "kv_offloading_size": tier}

    def emit(events):
        for event in events:
            replies[int(event.request_id)].append(event)

    with harsh_engine(folder, restless=False, **settings) as engine:
        for index, prompt in enumerate(prompts):
            engine.add(str(index), prompt, full_logprobs(8, frequency_penalty=index))
        while len(replies[0]) < 2:
            engine.step(emit)
        for paused in (True, False):
            for index in "01":
                engine.pause(index, paused)
            while engine.step(emit):
                pass
            stats = engine.stats()
            assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)
            assert [len(reply) < 8 for reply in replies] == [paused, paused]
    assert oracle_errors(oracle, prompts, replies).max() < 1e-3
