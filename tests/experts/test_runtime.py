"""The expert runtime with no engine, model or scheduler around it."""

import mmap
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import torch

from rimuru.experts import store as store_module
from rimuru.experts.cache import ExpertCache
from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.lanes.demand import DemandRuntime
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.runtime import MoEContext
from rimuru.experts.store import HostStore
from rimuru.kernels import native
from rimuru.kernels.backend import load_kernels
from rimuru.kernels.device_memory import DeviceMemory
from rimuru.kernels.matrices import Expert
from rimuru.kernels.operands import Counters, CpuCosts, Lane
from rimuru.kernels.reference.moe import apply_expert
from rimuru.kernels.scratch import Scratch
from rimuru.memory.allocator import Slot
from rimuru.memory.geometry import PAGE_UNIT, choose_geometry
from rimuru.pool.storage import Pool
from rimuru.quant.codecs.integer import Int4
from rimuru.utils.units import GIB
from tests.support.host_experts import fill_randomly
from tests.support.matrices import page_layout

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


def untouched_memory(size):
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError:
        pytest.skip("this system does not lend address space without RAM behind it")
    return SimpleNamespace(bytes=torch.frombuffer(mapping, dtype=torch.uint8))


@pytest.mark.parametrize("lane", [Lane.FETCH, Lane.CPU], ids=lambda lane: lane.name)
def test_experts_beyond_512_gib_of_host_memory_are_served(monkeypatch, lane):
    if lane == Lane.CPU and native.unavailable_reason():
        pytest.skip("needs the C++ kernel")
    monkeypatch.setattr(store_module, "HostBuffer", untouched_memory)
    # Only the last layer's experts are ever written or read.
    vast, small = page_layout(64, 1 << 20, "float32"), page_layout(64, 32, "float32", Int4(32))
    layout, device = ExpertLayout(pages=(vast,) * 172 + (small,), per_layer=4, top_k=2), torch.device("cpu")
    store, layer, kernels = HostStore(layout, layout.total), layout.layers - 1, load_kernels("reference")
    assert store.homes[-4] * PAGE_UNIT == 172 * 3 * GIB > 512 * GIB
    experts = [Expert.at(store.page(4 * layer + index), small) for index in range(4)]
    for matrix in (matrix for expert in experts for matrix in expert[:2]):
        fill_randomly(matrix, None)

    pool = Pool(choose_geometry([(vast.nbytes, 1), (small.nbytes, 1)], 256), 1, DeviceMemory(device))
    cache, counters = ExpertCache(layout, store, pool, kernels), torch.zeros(Counters.SIZE, dtype=torch.int64)
    cache.grant([Slot(1, index * layout.class_bytes[1] // PAGE_UNIT) for index in range(4)])
    on_cpu = lane == Lane.CPU
    with closing(CpuLane(layout, store, 1, 3, kernels, counters)) if on_cpu else nullcontext() as cpu:
        if cpu:
            cpu.costs[1] = CpuCosts(0.0, 0.01, 0.0)
            cpu.workers.wake()
        runtime, x = (
            DemandRuntime(MoEContext(cache, kernels, Scratch(device), counters), cpu),
            torch.randn(3, 64),
        )
        runtime.begin(3)
        routing, uses = runtime.prepare_routing(layer, torch.ones(3))
        kernels.route_softmax(torch.randn(3, 4), True, routing, uses)
        mixture, placement = runtime.serve(layer, x, routing)
        runtime.join()
        runtime.end()
        outputs = (mixture.cpu_outputs if on_cpu else mixture.outputs).clone()
    ids = routing.ids.flatten().tolist()
    assert {int(placement.lanes[expert]) for expert in ids} == {lane}
    expected = [
        apply_expert(x[row // 2], experts[expert], small.activation) for row, expert in enumerate(ids)
    ]
    torch.testing.assert_close(outputs, torch.stack(expected))
