"""Times the bus and the CPU lane at start, both at once, since they share the host's memory."""

import itertools
import logging
import statistics
import time

import numpy as np
import torch

from rimuru.errors import StartupError
from rimuru.experts.lanes.cpu import TIMEOUT_SECONDS, CpuLane
from rimuru.experts.lanes.pace import HANDSHAKE_SECONDS
from rimuru.experts.runtime import MoEContext
from rimuru.kernels.operands import Counters, CpuCosts, Lane
from rimuru.kernels.streams import Marker, SideStream, upload
from rimuru.utils.units import MIB

logger = logging.getLogger(__name__)

PROBE_TOKENS = 64  # the most that one trial posts
_BUSY_EXPERT_TOKENS = 32
_SECONDS_PER_CASE = 0.15
_BUS_TRIAL_BYTES, _BUS_TRIALS = 256 * MIB, 7


class _Trials:
    """Each trial takes the next experts of the store, so that it finds them in no cache."""

    def __init__(self, lane: CpuLane, context: MoEContext) -> None:
        self._lane, self._context, self._device = lane, context, context.counters.device
        store = context.cache.store
        self._homes = itertools.cycle(store.homes[store.experts].tolist())
        self._side = SideStream(self._device)
        self.fetch_seconds: list[float] = []

    def cpu_seconds(self, experts: int, tokens_each: int) -> float:
        deadline, seconds = time.monotonic() + _SECONDS_PER_CASE, [self._run(experts, tokens_each)]
        while time.monotonic() < deadline and len(seconds) < 50:
            seconds.append(self._run(experts, tokens_each))
        return statistics.median(seconds)

    def _run(self, experts: int, tokens_each: int) -> float:
        cache, counters, device = self._context.cache, self._context.counters, self._device
        layout, assignments = cache.layout, experts * tokens_each
        ids = np.full(assignments + -assignments % layout.top_k, -1, dtype=np.int32)
        ids[:assignments] = np.arange(assignments) % experts
        homes, lanes = np.zeros((2, layout.per_layer), dtype=np.int32)
        homes[:experts], lanes[:experts] = list(itertools.islice(self._homes, experts)), Lane.CPU
        request = [upload(values, device) for values in (ids.reshape(-1, layout.top_k), lanes, homes)]
        x = torch.ones(len(request[0]), layout.hidden, dtype=layout.dtype, device=device)
        pairs = [(home, 0) for home in itertools.islice(self._homes, experts)]
        copies, bus_counters = (
            upload(np.append(experts, pairs).astype(np.int32), device),
            torch.zeros_like(counters),
        )

        before = self._lane.workers.busy_seconds
        with self._side.fork():
            source = cache.store.buffer.bytes
            self._context.kernels.fetch_pages(
                source, cache.pool.bytes, copies, cache.store.page_bytes, bus_counters
            )
        self._lane.post(x, *request)
        self._lane.collect()
        self._side.join()
        Marker(device).wait()
        if counters[Counters.CPU_STALLED]:
            raise StartupError(
                f"the CPU lane gave no answer in {TIMEOUT_SECONDS:g} s: start with --cpu-threads 0"
            )
        self.fetch_seconds.append(max(int(bus_counters[Counters.BUS_NS]), 1) / 1e9 / experts)
        return self._lane.workers.busy_seconds - before


def measure_bus(context: MoEContext) -> float:
    """Bytes a second that the fetch lane brings. Overwrites the pool's first expert page."""
    store, seconds = context.cache.store, []
    homes = store.homes[store.experts[: max(_BUS_TRIAL_BYTES // store.page_bytes, 1)]]
    pairs = np.column_stack((homes, np.zeros_like(homes)))
    copies = upload(np.append(len(homes), pairs).astype(np.int32), context.counters.device)
    for _ in range(_BUS_TRIALS):
        counters = torch.zeros_like(context.counters)
        context.kernels.fetch_pages(
            store.buffer.bytes, context.cache.pool.bytes, copies, store.page_bytes, counters
        )
        seconds.append(max(int(counters[Counters.BUS_NS]), 1) / 1e9)
    return len(homes) * store.page_bytes / statistics.median(seconds)


def measure_costs(lane: CpuLane, context: MoEContext) -> CpuCosts:
    """Overwrites the pool's first expert page."""
    layout, trials = context.cache.layout, _Trials(lane, context)
    several = min(max(layout.top_k, 2), layout.per_layer)
    lane.workers.wake()
    try:
        trials.cpu_seconds(1, 1)  # compiles the kernels
        one, light = trials.cpu_seconds(1, 1), trials.cpu_seconds(several, 1)
        heavy = trials.cpu_seconds(several, _BUSY_EXPERT_TOKENS)
    finally:
        lane.workers.sleep()
    latency = min(max((one * several - light) / max(several - 1, 1), 0.0), light / 2)
    per_expert = (light - latency) / several
    per_token = max(heavy - latency, 0.0) / (several * _BUSY_EXPERT_TOKENS)
    lane.fetch_seconds = fetch = statistics.median(trials.fetch_seconds)
    logger.info(
        "CPU lane: %d threads (%s) read experts at %.0f GB/s, beside the bus at %.0f GB/s",
        lane.workers.threads,
        lane.workers.instruction_set,
        layout.page.nbytes / max(per_expert, 1e-9) / 1e9,
        layout.page.nbytes / fetch / 1e9,
    )
    costs = CpuCosts((latency + HANDSHAKE_SECONDS) / fetch, per_expert / fetch, per_token / fetch)
    logger.debug("%s", costs)
    return costs
