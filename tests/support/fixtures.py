"""Fixtures for every test that builds an engine."""

from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch

from rimuru.engine import builder
from rimuru.experts.lanes import cpu
from rimuru.kernels.device_memory import ReleasableMemory
from rimuru.kernels.native import ExpertWorkers
from rimuru.kernels.operands import CpuCosts
from rimuru.kernels.streams import SideStream
from rimuru.pool.storage import Pool
from tests.support import engines
from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's folder and its oracle."""

    @cache
    def build(family="qwen3_moe", **overrides):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny(family, folder, **overrides)

    return build


@pytest.fixture
def even_split(monkeypatch):
    """Tiny experts cost less than the handshake, so measured costs would never give the CPU lane any."""
    monkeypatch.setattr(
        builder, "measure_costs", lambda lane, context: [CpuCosts(0.1, 0.5, 0.05)] * len(lane.costs)
    )
    monkeypatch.setattr(cpu.Pace, "observe", lambda *counters: False)


@pytest.fixture
def late_copies(monkeypatch):
    @contextmanager
    def late(self, fork=SideStream.fork):
        with fork(self):
            if torch.cuda.is_available():
                torch.cuda._sleep(2_000_000)  # cycles
            yield

    monkeypatch.setattr(SideStream, "fork", late)


@pytest.fixture
def poisoned_on_waking(monkeypatch):
    """A card may hand back the very memory that it was given, with the old bytes in it."""

    def acquire(memory, acquire=ReleasableMemory.acquire):
        acquire(memory)
        for tensors in memory.taken.values():
            for tensor in tensors:
                tensor.fill_(0xFF)

    monkeypatch.setattr(ReleasableMemory, "acquire", acquire)
    monkeypatch.setattr(engines, "PoisonedPool", Pool)  # checksums count on padding that starts as zeros


@pytest.fixture
def use_instruction_set(monkeypatch):
    def use(name):
        monkeypatch.setattr(cpu, "ExpertWorkers", partial(ExpertWorkers, instruction_set=name))

    return use
