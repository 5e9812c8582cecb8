"""Starts on machines that we lack. The driver, the card and the limit on pinning are fakes."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
import torch

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.engine import Engine
from rimuru.errors import StartupError
from rimuru.kernels import pinned
from rimuru.utils.units import GIB, MIB


class Fetched(Exception):
    pass


class Remote:
    """Stops the start where the download would begin, and notes what is pinned by then."""

    def __init__(self, name, pins=()):
        self.spec, self._pins = StandIn(name).spec, pins

    def open(self, shard):
        raise Fetched(sum(self._pins))


@pytest.fixture
def pins(monkeypatch):
    """The sizes that are pinned, by a driver that allows 512 MiB in all."""
    held = {}

    def register(address, size):
        if sum(held.values()) + size > 512 * MIB:
            return "out of memory"
        held[address] = size
        return None

    monkeypatch.setattr(pinned, "_register", register)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostUnregister=held.pop))
    return held.values()


def test_the_limit_on_pinning_is_found_before_the_download(pins, caplog):
    card = SimpleNamespace(used=lambda: GIB // 2, free=lambda: 8 * GIB)
    source = Remote("standin:qwen3-30b-a3b:1", pins)
    source.spec = partial(replace, source.spec(), vocab_size=1000)
    config = EngineConfig(device="cpu")
    with caplog.at_level(logging.INFO), pytest.raises(Fetched) as stop:
        Engine(source, config, ranks=nullcontext(Ranks(card=card)))
    assert 256 * MIB < stop.value.args[0] <= 512 * MIB
    assert "CUDA can pin only" in caplog.text and "must stay on the GPU alone" in caplog.text
    assert not pins


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "535.104")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12020)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_too_old_for_torch_stops_the_start(old_driver, device):
    with pytest.raises(StartupError, match=r"driver 535\.104 .* 12\.2, .*CUDA 13\.0.*--device cpu"):
        Engine(Remote("standin:tiny"), EngineConfig(device=device))


def test_a_torch_without_cuda_beside_a_card_stops_the_start(old_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(StartupError, match=r"install a CUDA build of torch.*--device cpu"):
        Engine(Remote("standin:tiny"), EngineConfig())


def test_the_cpu_serves_where_the_user_chose_it(old_driver, monkeypatch):
    with pytest.raises(Fetched):
        Engine(Remote("standin:tiny"), EngineConfig(device="cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Fetched):
        Engine(Remote("standin:tiny"), EngineConfig())
