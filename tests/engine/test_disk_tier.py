"""Experts that RAM lacks come from the disk, against transformers. With a GPU these run on it."""

import errno
import fcntl
import logging
import os
import shutil
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import pytest
import torch

from benchmarks.disk_tier import cached_bytes, evict
from rimuru.engine import disk_tier
from rimuru.errors import EngineError, StartupError
from rimuru.experts.disk import lanes, repack
from rimuru.experts.disk.lanes import DeviceAskingRuntime
from rimuru.kernels.native import disk
from tests.support.disk import a_third, before_each_read, erratic_reads, save_mixed_gguf
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.lanes import LANES, needs_native

pytestmark = needs_native

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS, REPLIES = random_prompts([3, 41, 17, 1]), [full_logprobs(count) for count in (9, 4, 6, 8)]
LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 64, "dtype": "float32"}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """Each has enough layers for a third of its experts to be two layers of every page class."""

    @cache
    def build(name):
        if name != "gguf":
            return tiny({"plain": "qwen3_moe", "hybrid": "qwen3_5_moe"}.get(name, name), num_hidden_layers=7)
        original = tiny(num_hidden_layers=16, moe_intermediate_size=64)
        return save_mixed_gguf(*original, tmp_path_factory.mktemp("gguf") / "mixed.gguf")

    return build


@pytest.fixture(autouse=True)
def no_stall_on_a_busy_cpu(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(lanes, "TIMEOUT_SECONDS", 30)


@pytest.fixture
def own_copy(model, tmp_path):
    folder, oracle = model("plain")
    return shutil.copytree(folder, tmp_path / "model"), oracle


def disk_engine(path, slots=None, **settings):
    sizes = {
        "pool_memory": pool_memory(path, 100, slots, dtype="float32"),
        "expert_host_memory": a_third(path),
    }
    return harsh_engine(path, **sizes | LIMITS | settings)


def assert_exact(engine, oracle):
    assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("name", "lane", "repacked"),
    [
        ("plain", "cpu", False),
        ("plain", "fetch", True),
        ("plain", "stream", False),
        ("hybrid", "fetch", False),
        ("hybrid", "stream", True),
        ("qwen4_exp", "fetch", True),
        ("gguf", "fetch", False),
        ("gguf", "cpu", True),
        ("gguf", "stream", False),
    ],
)
def test_a_burst_is_exact_with_ram_for_a_third(
    model, tmp_path, even_split, late_copies, name, lane, repacked
):
    path, oracle = model(name)
    settings = LANES[lane] | ({"repack_dir": tmp_path} if repacked else {})
    slots = 5 * oracle.config.num_hidden_layers if lane == "stream" else None
    with erratic_reads(), disk_engine(path, slots, **settings) as engine:
        assert_exact(engine, oracle)
        stats, runner = engine.stats(), engine._runner
        store, graphs = runner.disk.store, list(runner._graphs)
        assert len(store.buffer.bytes) <= a_third(path) < stats.disk_read_bytes
        assert len(store.pages) == (2 if name == "gguf" else 1)
        assert lane == "stream" or int(store.mailbox.done) > 10
        assert not runner.disk._suspended
        assert store.readers.bytes_read == store.bytes_read  # so no Python thread read any
    assert stats.expert_uses[lane] > 0
    assert any(isinstance(each, DeviceAskingRuntime) for each in graphs) == torch.cuda.is_available()


def test_a_read_that_outlasts_the_devices_wait_changes_no_answer(model, monkeypatch, caplog):
    (folder, oracle), slow = model("plain"), threading.Event()
    monkeypatch.setattr(lanes, "TIMEOUT_SECONDS", 0.2)

    def delay():
        if slow.is_set():
            slow.clear()
            time.sleep(0.5)

    with before_each_read(delay), disk_engine(folder, restless=False, expert_loading="demand") as engine:
        engine._runner.disk.store.rate = float("inf")
        prompts = random_prompts([2, 5])
        slow.set()
        replies = run(engine, prompts, full_logprobs(25))
        assert int(engine._runner.disk.store.mailbox.done) > 10  # the device has taken the asking back
    assert "computed again" in caplog.text
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE


def test_on_a_disk_too_slow_for_the_devices_wait_only_the_host_asks(model):
    folder, oracle = model("plain")
    with disk_engine(folder, expert_loading="demand") as engine:
        engine._runner.disk.store.rate = 1
        assert_exact(engine, oracle)
        assert int(engine._runner.disk.store.mailbox.request) == 0


def test_it_starts_empty_and_fills_the_device_and_then_ram_with_the_hottest(model):
    folder, _ = model("plain")
    with disk_engine(folder, restless=False) as engine:
        cache, store = engine._runner.cache, engine._runner.disk.store
        assert (cache.table < 0).all()
        while engine.step(print):
            pass
        order, read = cache.layout.hot_order(), store.bytes_read
        assert set((cache.table >= 0).nonzero().flatten().tolist()) == set(order[: cache.slots])
        for expert in order[cache.slots :][: store.pages[0]]:
            store.ask([expert])
            store.wait()
        assert store.bytes_read == read
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.1  # nothing polls


def test_a_long_prompt_reads_each_expert_once_and_leaves_the_hot_ones_in_ram(model, tmp_path):
    folder, _ = model("plain")
    settings = {"expert_loading": "stream", "repack_dir": tmp_path, "expert_host_memory": 2 * a_third(folder)}
    with disk_engine(folder, 24, restless=False, **settings) as engine:
        store = engine._runner.disk.store
        hot, page = list(range(40, 56)), store.layout.class_bytes[0]
        store.readers.scores[hot] = 5
        for experts in hot[:8], hot[8:]:
            store.ask(experts)
            store.wait()
        before = store.bytes_read
        engine.add("0", random_prompts([30])[0], full_logprobs(1))
        engine.step(print)
        assert engine.stats().expert_uses["fetch"] == 0
        assert store.bytes_read - before <= (store.layout.total - len(hot)) * page
        assert store.bytes_read > before
        torch.empty(1, device=engine._runner.cache.pool.device).cpu()  # waits for the pass
        before = store.bytes_read
        for experts in hot[:8], hot[8:]:
            store.ask(experts)
            store.wait()
        assert store.bytes_read == before


def test_permanent_experts_rounding_and_sleep_work_over_the_disk(model):
    folder, _ = model("plain")
    settings = {"quantization": "int8", "expert_offload_limit": 49, "enable_sleep_mode": True} | LIMITS
    settings |= {"pool_memory": pool_memory(folder, 100, 10), "restless": False}
    tables = []
    for bound in None, a_third(folder, "int8"):
        with harsh_engine(folder, expert_host_memory=bound, **settings) as engine:
            engine.sleep(1, print)
            engine.wake_up()
            tables.append([[event.token for event in reply] for reply in run(engine, PROMPTS, REPLIES)])
            assert bool(engine.stats().disk_read_bytes) == bool(bound)
    assert tables[0] == tables[1]


@pytest.mark.parametrize("source", ["direct", "buffered", "repacked"])
def test_the_page_cache_keeps_none_of_the_weights(own_copy, tmp_path, source):
    (folder, _), weights = own_copy, own_copy[0] / "model.safetensors"
    evict([weights])
    if cached_bytes(weights):
        pytest.skip("needs a temporary folder on a disk")
    repacking = {"repack_dir": tmp_path} if source == "repacked" else {}
    with (
        without_direct_io() if source == "buffered" else nullcontext(),
        disk_engine(folder, **repacking) as engine,
    ):
        run(engine, PROMPTS[:1], REPLIES[0])
    assert cached_bytes(weights) < weights.stat().st_size / 4  # its header, and what was read ahead of that
    assert not any(map(cached_bytes, tmp_path.glob("*.experts")))


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(path.stat().st_size // 2 - 1))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("loading", ["demand", "stream"])
@pytest.mark.parametrize(("repacked", "damage"), [(False, overwrite), (True, truncate)])
def test_a_file_that_changes_stops_the_engine_before_any_token(
    own_copy, tmp_path, monkeypatch, loading, repacked, damage
):
    monkeypatch.setattr(lanes, "TIMEOUT_SECONDS", 0.1)
    (folder, _), events = own_copy, []
    settings = {"expert_loading": loading, "repack_dir": tmp_path if repacked else None}
    with disk_engine(folder, 35, restless=False, **settings) as engine:
        engine._runner.disk.store.rate = float("inf")
        (path,) = tmp_path.glob("*.experts" if repacked else "model/*.safetensors")
        damage(path)
        engine.add("0", [1, 2, 3], full_logprobs(3))
        with pytest.raises(EngineError, match=f"{path.name} was changed"):
            while engine.step(events.extend):
                pass
    assert not events


@pytest.mark.parametrize("quantization", [None, "int8"], ids=["native threads", "python's"])
def test_an_io_error_names_the_file(model, monkeypatch, quantization):
    (folder, _), errors = model("plain"), [0]
    settings = {"quantization": quantization, "expert_host_memory": a_third(folder, quantization)}
    settings |= {"pool_memory": pool_memory(folder, 100, 35, quantization=quantization)}
    with (
        before_each_read(lambda: errors[-1]),
        disk_engine(folder, expert_loading="stream", **settings) as engine,
    ):
        errors.append(errno.EIO)
        monkeypatch.setattr(os, "preadv", mock.Mock(side_effect=OSError(errno.EIO, "Input/output error")))
        with pytest.raises(EngineError, match=r"model.safetensors cannot be read \(Input/output error\)"):
            run(engine, PROMPTS, REPLIES)


def test_a_disk_that_hangs_ends_the_hosts_wait_too(model, monkeypatch):
    (folder, _), moving = model("plain"), threading.Event()
    moving.set()
    with (
        before_each_read(lambda: not moving.wait(5)),
        disk_engine(folder, 35, expert_loading="stream") as engine,
    ):
        monkeypatch.setattr(disk, "PATIENCE_SECONDS", 0.05)
        moving.clear()
        with pytest.raises(EngineError, match="has given no expert"):
            run(engine, PROMPTS, REPLIES)
        moving.set()


@contextmanager
def without_direct_io():
    def refuse(descriptor, command, flags=0, fcntl=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return fcntl(descriptor, command, flags)

    with mock.patch.object(fcntl, "fcntl", refuse):
        yield


def test_a_file_system_without_direct_io_serves_in_place_and_takes_no_repack(model, tmp_path, caplog):
    folder, oracle = model("plain")
    with without_direct_io():
        with disk_engine(folder) as engine:
            assert_exact(engine, oracle)
        with pytest.raises(StartupError, match="no direct I/O"), disk_engine(folder, repack_dir=tmp_path):
            pass
    assert "no direct I/O" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_repack_is_made_once_and_again_for_other_weights_or_bytes(own_copy, tmp_path, monkeypatch, caplog):
    (folder, oracle), files = own_copy, tmp_path / "new" / "folder"
    caplog.set_level(logging.INFO, "rimuru")

    def repacks():
        caplog.clear()
        with disk_engine(folder, repack_dir=files):
            assert len(list(files.iterdir())) == 1
        return "Repacking" in caplog.text

    assert [repacks(), repacks()] == [True, False]
    os.utime(folder / "model.safetensors")
    assert repacks()
    monkeypatch.setattr(repack, "VERSION", repack.VERSION + 1)
    assert repacks()
    for damage in truncate, overwrite:
        damage(*files.iterdir())
        assert repacks()
    with disk_engine(folder, repack_dir=files) as engine:
        shutil.rmtree(files)
        assert_exact(engine, oracle)


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (mock.patch.object(shutil, "disk_usage", lambda path: mock.Mock(free=1 << 20)), "1.00 MiB is free"),
        (mock.patch.object(os, "fdatasync", side_effect=OSError(errno.ENOSPC, "No space")), "No space"),
    ],
    ids=["beforehand", "while writing"],
)
def test_a_full_disk_stops_the_start_and_leaves_nothing(model, tmp_path, patch, message):
    with (
        patch,
        pytest.raises(StartupError, match=message),
        disk_engine(model("plain")[0], repack_dir=tmp_path),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_nothing_is_written_where_ram_holds_every_expert(model, tmp_path):
    with disk_engine(model("plain")[0], repack_dir=tmp_path, expert_host_memory=1 << 30) as engine:
        assert engine._runner.disk is None and engine.stats().disk_read_bytes is None
    assert not list(tmp_path.iterdir())


def test_a_slow_disk_stops_a_start_that_did_not_ask_for_it(model, monkeypatch):
    folder, oracle = model("plain")
    monkeypatch.setattr(disk_tier, "read_rate", lambda path: 0.4e9)
    size = pool_memory(folder, 100)
    short = {"device": "cpu", "pool_memory": size, "host_memory": (1 << 30) + size + 3 * a_third(folder)}
    with pytest.raises(StartupError, match=r"only 0.40 GB/s"), harsh_engine(folder, **short, **LIMITS):
        pass
    with disk_engine(folder, **short):
        pass
    monkeypatch.setattr(disk_tier, "read_rate", lambda path: 0.6e9)
    with harsh_engine(folder, **short, **LIMITS) as engine:
        assert_exact(engine, oracle)
        assert engine.stats().disk_read_bytes
