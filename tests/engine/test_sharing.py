"""Fair shares in the real engine."""

import pytest

from rimuru.engine import engine as engine_module
from rimuru.sampling import Origin
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_a_turn_is_in_the_step_after_a_slow_one_and_those_that_it_displaces_stay_exact(
    tiny, monkeypatch, family
):
    monkeypatch.setattr(engine_module, "_SLOW_STEP_SECONDS", -1)
    folder, oracle = tiny(family)
    prompts = random_prompts([9, 5, 7, 4, 6])
    replies = [[] for _ in prompts]

    def emit(events):
        for event in events:
            replies[int(event.request_id)].append(event)

    with harsh_engine(folder, restless=False, pool_memory=pool_memory(folder, 200), max_num_seqs=3) as engine:
        for index, prompt in enumerate(prompts[:-1]):
            engine.add(str(index), prompt, full_logprobs(8, origin=Origin("ann", str(index // 3))))
        while len(replies[0]) < 2 or engine._in_flight is None:
            engine.step(emit)
        running = engine.stats().steps
        engine.step(emit)  # the turn comes during this call, which waits for the running step
        engine.add("4", prompts[-1], full_logprobs(2, origin=Origin("bob")))
        while not replies[-1]:
            engine.step(emit)
        assert (engine.stats().steps - running, engine.stats().preemptions) == (2, 1)
        while engine.step(emit):
            pass
    assert list(map(len, replies)) == [8, 8, 8, 8, 2]
    assert oracle_errors(oracle, prompts, replies).max() < 1e-3
