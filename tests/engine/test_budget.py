import pytest

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sizing import budget, machine
from rimuru.errors import StartupError
from rimuru.utils import host_memory
from rimuru.utils.units import GIB, MIB


def needs_of(folder, **settings):
    return budget.assess(Checkpoint(str(folder)).spec(), EngineConfig(**settings), on_gpu=True)


@pytest.mark.parametrize(
    ("pool", "available", "expected"),
    [
        (20 * GIB, 60 * GIB, 4 * GIB),
        (GIB, 60 * GIB, 2 * GIB),
        (20 * GIB, 5 * GIB, 2.5 * GIB),
        (20 * GIB, -GIB, 0),
    ],
)
def test_the_default_host_tier_follows_the_pool_and_the_ram(tiny, pool, available, expected):
    needs = needs_of(tiny()[0])
    size = budget.default_host_tier_bytes(
        needs, pool, needs.store_bytes + needs.host_embedding_bytes + available
    )
    assert 0 <= expected - size < needs.geometry.huge_bytes


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (3, r"host tier \(3.00 GiB\).* 2.00 GiB available.* --kv-offloading-size"),
        (1e-9, "holds from 36.00 KiB"),
    ],
)
def test_a_host_tier_that_cannot_be_is_refused(tiny, monkeypatch, size, message):
    monkeypatch.setattr(machine, "available_host_memory", lambda: host_memory.HostMemory(2 * GIB, "it"))
    with pytest.raises(StartupError, match=message):
        Engine(Checkpoint(str(tiny()[0])), EngineConfig(pool_memory=MIB, kv_offloading_size=size))


def test_the_rotary_table_counts_among_the_dense_weights(tiny):
    long, short = (needs_of(tiny("qwen3_next")[0], max_model_len=length) for length in (4096, 96))
    assert long.dense_bytes - short.dense_bytes == 4000 * 8 * 4
