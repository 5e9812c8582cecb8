"""Families that pool several tokens into an entry, and keep the unfinished one as state."""

import pytest

from rimuru.engine.runner import recurrent_metadata
from rimuru.scheduler.prefix import snapshots
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run


@pytest.mark.parametrize("tier", [0, 0.01])
@pytest.mark.parametrize(("family", "states"), [("qwen4_exp", 8), ("glm5_next", 8), ("deepseek_v4", 12)])
def test_preemption_and_prefix_hits_inside_an_entry(tiny, monkeypatch, family, states, tier):
    """Snapshots cut a pass into rounds, and blocks that share a state page copy their parts in turn."""
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    monkeypatch.setattr(recurrent_metadata, "ROUND_TOKENS", 11)
    folder, oracle = tiny(family)
    settings = {"max_num_batched_tokens": 64, "kv_offloading_size": tier, "expert_loading": "stream"}
    with harsh_engine(folder, pool_memory=pool_memory(folder, 600, states=states), **settings) as engine:
        page_tokens = engine._runner.cache.pool.geometry.kv_tokens
        prompts = random_prompts([3 * page_tokens - 8, 3 * page_tokens - 7])
        engine._scheduler._running.max_step_pages = 7  # so only one can have a fourth page
        engine._scheduler._manager._quota = 1 << 40  # and cached prefixes stay in the pool
        engine._scheduler.governor.rations = False  # on a GPU it would set that quota at every step
        replies = run(engine, prompts, full_logprobs(14))
        assert engine.stats().preemptions > 0
        for again in (prompts[1] + [event.token for event in replies[1]] + [7], [*prompts[0][:-2], 7]):
            prompts.append(again)
            replies += run(engine, [again], full_logprobs(2))
    after_reply, in_prompt = (events[0].cached_tokens for events in replies[2:])
    assert after_reply % 4 == 2 and in_prompt > 0
    assert oracle_errors(oracle, prompts, replies).max() < 1e-3
