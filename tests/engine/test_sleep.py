"""An engine that sleeps and wakes, against transformers. On a machine with a GPU these run on it."""

import math
import shutil
from contextlib import contextmanager
from ctypes import c_size_t
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.config import EngineConfig
from rimuru.engine import sleep
from rimuru.engine.sizing.budget import HOST_OVERHEAD
from rimuru.errors import SleepError, StartupError
from rimuru.kernels import device_memory, native
from rimuru.scheduler.prefix import snapshots
from rimuru.utils.units import GIB, MIB
from tests.support.engines import full_logprobs, harsh_engine, nap, oracle_errors, pool_memory, random_prompts

pytestmark = pytest.mark.usefixtures("poisoned_on_waking")

TOLERANCE = 1e-3  # on any log-probability, in float32
LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 128}
PROMPTS = random_prompts([40, 3, 17])
LANE = {} if native.unavailable_reason() else {"cpu_threads": 1, "expert_loading": "demand"}


@pytest.fixture(autouse=True)
def short_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)


@contextmanager
def sleepy(folder, kv_tokens=400, restless=True, **settings):
    settings = {"enable_sleep_mode": True} | LIMITS | settings
    size = pool_memory(folder, kv_tokens, slots=20, **settings)
    with harsh_engine(folder, restless, **{"pool_memory": size} | settings) as engine:
        engine._sleep._most_ram = math.inf  # whatever this machine has
        yield engine


def limit_ram(monkeypatch, engine, nbytes):
    tables = sum(map(len, engine._sleep._memory.taken["tables"]))
    free = SimpleNamespace(available=HOST_OVERHEAD + tables + nbytes)
    monkeypatch.setattr(sleep, "available_host_memory", lambda: free)


def run(engine, prompts, tokens=8, between_steps=lambda emit: None):
    """One request arrives at each step."""
    replies, arrivals = [[] for _ in prompts], list(enumerate(prompts))

    def emit(events):
        for event in events:
            replies[int(event.request_id)].append(event)

    while engine.step(emit) or arrivals:
        between_steps(emit)
        if arrivals:
            index, prompt = arrivals.pop(0)
            engine.add(str(index), prompt, full_logprobs(tokens))
    assert [len(reply) for reply in replies] == [tokens] * len(prompts)
    return replies


def assert_exact(oracle, prompts, replies):
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"expert_offload_limit": 14, "kv_offloading_size": 0.001}),
        ("qwen3_5_moe", LANE if torch.cuda.is_available() else {}),  # its threads need cores to spare
    ],
    ids=["with permanent experts and a host tier", "a hybrid"],
)
def test_logits_are_right_after_a_hundred_cycles_under_load(tiny, even_split, family, settings):
    folder, oracle = tiny(family)
    shared, *tails = random_prompts([35, 9, 30, 2, 41, 5, 18, 26, 1, 12, 7])
    prompts, cycles = [shared + tail if index % 3 else tail for index, tail in enumerate(tails)], count()
    with sleepy(folder, kv_tokens=200, **settings) as engine:

        def cycle(emit):
            if engine.stats().running:
                nap(engine, level=2 if next(cycles) % 25 == 5 else 1, emit=emit)

        replies = run(engine, prompts, 44, cycle)
        assert engine.stats().expert_uses["cpu" if settings.get("cpu_threads") else "fetch"] > 0
    assert next(cycles) >= 100
    assert_exact(oracle, prompts, replies)


@pytest.mark.parametrize(
    ("family", "settings", "level"),
    [
        ("qwen3_moe", LANE, 1),
        ("gpt_oss", {"pool_memory": 8 * MIB}, 2),
        ("qwen3_5_moe", {"pool_memory": 8 * MIB}, 1),
        ("gemma4", {"pool_memory": 8 * MIB}, 1),
        ("qwen3_moe", {"memory_policy": "resident", "pool_memory": 8 * MIB}, 2),
        ("qwen3_moe", {"expert_loading": "stream", "pool_memory": 8 * MIB}, 1),
    ],
)
def test_prefixes_and_experts_are_back_on_waking(tiny, even_split, family, settings, level):
    folder, oracle = tiny(family)
    with sleepy(folder, restless=False, **settings) as engine:

        def resident():
            engine.peek()
            return sum(engine.stats().expert_map.resident)

        run(engine, PROMPTS[:1])
        cached, experts = run(engine, PROMPTS[:1])[0][0].cached_tokens, resident()
        nap(engine, level)
        assert resident() == experts > 0
        replies = run(engine, PROMPTS)
    assert replies[0][0].cached_tokens >= cached > 0
    assert_exact(oracle, PROMPTS, replies)


def test_what_ram_cannot_hold_is_read_or_computed_again(tiny, monkeypatch, caplog):
    folder, oracle = tiny("qwen3_moe")
    with sleepy(folder, restless=False, expert_offload_limit=14) as engine:
        run(engine, PROMPTS[:1])
        dense, expert, *others = map(len, engine._sleep._weights.pieces)
        pages = sum(map(len, engine._sleep._request_pages()))
        for room, unsaved in (
            (pages + dense + expert, len(others)),
            (pages + dense, 1 + len(others)),
            (pages, 2 + len(others)),
        ):
            limit_ram(monkeypatch, engine, room)
            engine.sleep(1, None)
            assert len(engine._sleep._saved.checksums) == unsaved
            engine.wake_up()
        replies = run(engine, PROMPTS[:1])
        assert replies[0][0].cached_tokens and "computed again" not in caplog.text

        limit_ram(monkeypatch, engine, 0)
        steps = count()
        replies += run(engine, PROMPTS, 8, lambda emit: next(steps) == 5 and nap(engine, emit=emit))
        assert "computed again" in caplog.text
    assert_exact(oracle, PROMPTS[:1] + PROMPTS, replies)


@pytest.mark.parametrize("changed", ["q_proj", "experts", None])
def test_it_sleeps_on_until_a_changed_checkpoint_is_put_back(tiny, tmp_path, changed):
    original, oracle = tiny("qwen3_moe")
    folder = shutil.copytree(original, tmp_path / "model")
    file = folder / "model.safetensors"
    with sleepy(folder, memory_policy="resident", pool_memory=8 * MIB) as engine:
        engine.sleep(2, None)
        file.unlink()
        if changed:
            tensors = load_file(original / file.name)
            tensors[next(name for name in tensors if changed in name)].view(-1)[0] += 1
            save_file(tensors, file)
        with pytest.raises(SleepError, match="put the old files back" if changed else "model.safetensors"):
            engine.wake_up()
        assert engine.is_asleep
        shutil.copy(original / file.name, file)
        engine.wake_up()
        assert_exact(oracle, PROMPTS, run(engine, PROMPTS))


def test_it_sleeps_on_while_the_memory_is_taken(tiny, monkeypatch):
    folder, oracle = tiny("qwen3_moe")

    def refuse():
        raise torch.OutOfMemoryError

    with sleepy(folder) as engine:
        run(engine, PROMPTS[:1])
        engine.sleep(1, None)
        with monkeypatch.context() as patch, pytest.raises(SleepError, match=r"needs .* of GPU memory"):
            last = engine._sleep._memory._regions[-1]
            if torch.cuda.is_available():  # the driver itself refuses
                patch.setattr(last, "_size", c_size_t(512 * GIB))
            else:
                patch.setattr(last, "acquire", refuse)
            engine.wake_up()
        engine.wake_up()
        assert_exact(oracle, PROMPTS, run(engine, PROMPTS))
        engine.sleep(1, None)  # and it closes while asleep


def test_without_the_flag_no_memory_is_special_and_sleep_is_refused(tiny):
    folder, _ = tiny("qwen3_moe")
    with harsh_engine(folder, pool_memory=8 * MIB, **LIMITS) as engine:
        assert type(engine._runner.cache.pool.memory) is device_memory.DeviceMemory
        with pytest.raises(SleepError, match="enable_sleep_mode"):
            engine.sleep(1, None)


def test_several_ranks_are_refused_by_name():
    with pytest.raises(StartupError, match=r"--enable-sleep-mode.*--tensor-parallel-size"):
        EngineConfig(enable_sleep_mode=True, tensor_parallel_size=2)


@pytest.mark.gpu
def test_the_card_gets_its_memory_back_and_graphs_still_replay(tiny):
    folder, oracle = tiny("qwen3_moe")
    with sleepy(folder, restless=False, pool_memory=2 * GIB) as engine:
        graphs, before = dict(engine._runner._graphs), torch.cuda.mem_get_info()[0]
        freed = []
        for owns_process in (False, True):
            engine.sleep(1, None, owns_process)
            freed.append(torch.cuda.mem_get_info()[0] - before)
            engine.wake_up()
        assert 1.9 * GIB < freed[0] < freed[1] - 16 * MIB  # the stacks of the smallest card take more
        assert graphs and engine._runner._graphs == graphs
        assert_exact(oracle, PROMPTS, run(engine, PROMPTS))
