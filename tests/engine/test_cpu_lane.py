import itertools
import threading
import time
from unittest import mock

import pytest
import torch

from rimuru.experts.lanes import cpu as cpu_lane
from rimuru.kernels.native import ExpertWorkers
from rimuru.kernels.operands import Counters
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.lanes import needs_native

pytestmark = needs_native


def lane_engine(folder):
    return harsh_engine(
        folder, pool_memory=pool_memory(folder, 200), max_num_batched_tokens=16, cpu_threads=1
    )


@pytest.mark.parametrize(
    ("family", "steps"), [("qwen3_moe", {0}), ("qwen3_moe", {5}), ("qwen3_5_moe", {3, 30})]
)
def test_a_pause_in_a_step_changes_no_answer(tiny, even_split, monkeypatch, caplog, family, steps):
    """To the GPU, a paused process is one whose workers do not answer."""
    monkeypatch.setattr(cpu_lane, "TIMEOUT_SECONDS", 0.3)
    (folder, oracle), prompts = tiny(family), random_prompts([37, 3, 20])
    params = [full_logprobs(4, prompt_logprobs=0), full_logprobs(35, presence_penalty=0.5), full_logprobs(6)]
    with lane_engine(folder) as engine:
        lane, clock, started = engine._cpu_lane, itertools.count(), engine._runner.launch
        wake, pending = lane.workers.wake, sorted(steps)

        def launch(*arguments):
            paused = pending and next(clock) >= pending[0]
            lane.workers.wake = lane.workers.sleep if paused else wake
            queued = started(*arguments)
            queued.ended.wait()
            if paused and queued.counters[Counters.CPU_STALLED]:
                pending.pop(0)
            return queued

        with mock.patch.object(engine._runner, "launch", launch):
            events = run(engine, prompts, params)
        lane.workers.wake = wake
        again = run(engine, prompts, full_logprobs(2))  # from whatever the prefix cache has kept
    assert not pending and "computed again" in caplog.text
    assert [len(reply) for reply in events] == [4, 35, 6]
    assert oracle_errors(oracle, prompts * 2, events + again).max() < 1e-3
    logprobs = oracle(torch.tensor(prompts[:1], device=oracle.device)).logits[0].log_softmax(-1)
    expected = [logprobs[position, token].item() for position, token in enumerate(prompts[0][1:])]
    assert [each.chosen for each in events[0][0].prompt_logprobs[1:]] == pytest.approx(expected, abs=1e-3)


def test_a_kernel_never_spins_as_long_as_a_displays_watchdog_allows():
    assert cpu_lane.TIMEOUT_SECONDS < 2


def test_requests_end_though_the_workers_never_answer_again(tiny, even_split, monkeypatch):
    monkeypatch.setattr(cpu_lane, "TIMEOUT_SECONDS", 0.05)
    (folder, oracle), prompts = tiny(), random_prompts([40])
    with harsh_engine(
        folder, pool_memory=pool_memory(folder, 200), max_num_batched_tokens=2, cpu_threads=1
    ) as engine:
        engine._cpu_lane.workers.sleep()
        monkeypatch.setattr(engine._cpu_lane.workers, "wake", lambda: None)
        assert oracle_errors(oracle, prompts, run(engine, prompts, full_logprobs(3))).max() < 1e-3


def test_a_pause_while_the_lane_is_measured_does_not_stop_the_start(tiny, monkeypatch):
    monkeypatch.setattr(cpu_lane, "TIMEOUT_SECONDS", 0.2)
    wake = ExpertWorkers.wake
    monkeypatch.setattr(ExpertWorkers, "wake", lambda self: threading.Timer(0.5, wake, [self]).start())
    with lane_engine(tiny()[0]) as engine:
        assert engine._cpu_lane.costs[0].per_expert > 0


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
