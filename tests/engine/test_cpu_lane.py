import time

import pytest

from rimuru.errors import EngineError
from rimuru.experts.lanes import cpu as cpu_lane
from rimuru.kernels import native
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run

pytestmark = pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the C++ kernel")


def lane_engine(folder):
    return harsh_engine(
        folder, pool_memory=pool_memory(folder, 200), max_num_batched_tokens=16, cpu_threads=1
    )


def test_a_stalled_worker_gives_an_error_and_no_token(tiny, even_split, monkeypatch):
    monkeypatch.setattr(cpu_lane, "TIMEOUT_SECONDS", 0.3)
    with lane_engine(tiny()[0]) as engine:
        monkeypatch.setattr(engine._cpu_lane.workers, "wake", lambda: None)
        engine.add("0", list(range(12)), full_logprobs(5))
        events = []
        with pytest.raises(EngineError, match=r"CPU lane gave no answer in 0\.3 s.*--cpu-threads 0"):
            while engine.step(events.extend):
                pass
    assert events == []


def test_measured_costs_give_exact_answers_and_idle_workers_sleep(tiny):
    folder, oracle = tiny()
    prompts = random_prompts([12, 3])
    with lane_engine(folder) as engine:
        assert engine._cpu_lane.costs[0].per_expert > 0
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(8))).max() < 1e-3
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.1
