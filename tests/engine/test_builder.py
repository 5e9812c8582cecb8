"""A start that cannot succeed stops early, with the cause and the numbers."""

from dataclasses import replace

import pytest
import torch

from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sizing import budget, machine
from rimuru.errors import StartupError
from rimuru.utils import host_memory
from rimuru.utils.units import GIB, MIB

QWEN = StandIn("standin:qwen3-30b-a3b")


class Unopened:
    """A model whose weights must not be fetched."""

    spec = staticmethod(QWEN.spec)

    def open(self):
        pytest.fail("the weights were fetched before the fit was checked")


def gpu_pool(card=80 * GIB, **settings):
    config = EngineConfig(**settings)
    needs = budget.assess(QWEN.spec(), config, on_gpu=True)
    return budget.gpu_pool_bytes(needs, config, used=GIB, free=card - GIB, coming=needs.dense_bytes), needs


def test_the_pool_gets_what_the_cap_leaves():
    pool, needs = gpu_pool(device_memory=32 * GIB)
    assert pool == 31 * GIB - needs.dense_bytes - budget.GROWTH_MARGIN
    assert needs.host_embedding_bytes == 151_936 * 2048 * 2
    assert gpu_pool(card=32 * GIB)[0] == pool - budget.DESKTOP_HEADROOM
    assert gpu_pool(pool_memory=5 * GIB)[0] == 5 * GIB


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"device_memory": 4 * GIB},
            r"4\.57 GiB needed, and --device-memory allows 4\.00 GiB.*128 experts of 9\.00 MiB",
        ),
        (
            {"card": 24 * GIB, "memory_policy": "resident"},
            r"card can give 23\.25 GiB.*6144 experts.*--memory-policy",
        ),
        (
            {"card": 24 * GIB, "device_memory": 32 * GIB},
            r"is 32\.00 GiB, but the card can give this process 24\.00 GiB",
        ),
        ({"device_memory": 8 * GIB, "pool_memory": 7 * GIB}, r"asks for 7\.00 GiB.*lower --pool-memory"),
    ],
)
def test_a_gpu_that_is_too_small(settings, message):
    with pytest.raises(StartupError, match=message):
        gpu_pool(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"host RAM for .* 6144 experts \(54\.00 GiB\).*4\.00 GiB available under the container's limit"),
        ({"pool_memory": 512 * MIB}, r"--pool-memory is 512\.00 MiB, but the pool needs at least 1\.13 GiB"),
        ({"max_model_len": 50_000}, "--max-model-len is 50000, but the model has 40960 positions"),
        ({"device_memory": GIB}, "use --pool-memory"),
        ({"device": "cuda:99"}, r"sees \d CUDA devices"),
        ({"memory_policy": "fixed", "resident_experts": 5}, "use 128 to 6144"),
    ],
)
def test_refusals_come_before_any_weights_are_fetched(monkeypatch, settings, message):
    limit = host_memory.HostMemory(4 * GIB, "the container's limit of 4.00 GiB")
    monkeypatch.setattr(machine, "available_host_memory", lambda: limit)
    with pytest.raises(StartupError, match=message):
        Engine(Unopened(), EngineConfig(**{"device": "cpu"} | settings))


def test_the_host_store_holds_only_what_may_be_offloaded():
    needs = budget.assess(QWEN.spec(), EngineConfig(expert_offload_limit=100), on_gpu=True)
    assert needs.store_bytes == 100 * 9 * MIB
    assert (needs.experts.floor, needs.least_experts) == (3, 6044 + 3)
    tied = budget.assess(replace(QWEN.spec(), tied_head=True), EngineConfig(), on_gpu=True)
    assert tied.host_embedding_bytes == 0


@pytest.mark.gpu
def test_closing_gives_the_memory_back():
    before = torch.cuda.memory_allocated()
    Engine(StandIn("standin:tiny"), EngineConfig(pool_memory=GIB, max_num_batched_tokens=8)).close()
    assert torch.cuda.memory_allocated() - before < GIB // 4
