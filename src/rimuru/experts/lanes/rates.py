"""Times the bus and the CPU lane at start, both at once, since they share the host's memory."""

import itertools
import logging
import statistics
import time

import numpy as np
import torch

from rimuru.errors import StartupError
from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.lanes.pace import HANDSHAKE_SECONDS
from rimuru.experts.runtime import MoEContext
from rimuru.kernels.operands import TIMEOUT_SECONDS, Counters, CpuCosts, CpuWork, Lane
from rimuru.kernels.streams import SideStream, upload
from rimuru.utils.units import MIB

logger = logging.getLogger(__name__)

PROBE_TOKENS = 64  # the most that one trial posts
_BUSY_EXPERT_TOKENS = 32
_MOST_WAITS = 10  # for one trial
_SECONDS_PER_CASE = 0.15
_BUS_TRIAL_BYTES, _BUS_TRIALS = 256 * MIB, 7


class _Trials:
    """Each trial takes the next experts of the store, so that it finds them in no cache."""

    def __init__(self, lane: CpuLane, context: MoEContext, page_class: int) -> None:
        self._lane, self._context, self._device = lane, context, context.counters.device
        self._class, self._slots = page_class, context.cache.classes[page_class]
        self._homes = itertools.cycle(context.cache.store.homes[self._slots.members].tolist())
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
        homes, lanes = np.zeros(layout.per_layer, np.int64), np.zeros(layout.per_layer, np.int32)
        homes[:experts], lanes[:experts] = list(itertools.islice(self._homes, experts)), Lane.CPU
        chosen, served, sources = (
            upload(each, device) for each in (ids.reshape(-1, layout.top_k), lanes, homes)
        )
        x = torch.ones(len(chosen), layout.hidden, dtype=layout.dtype, device=device)
        pairs = [(home, 0) for home in itertools.islice(self._homes, experts)]
        copies, bus_counters = upload(np.append(experts, pairs), device), torch.zeros_like(counters)

        before = self._lane.workers.busy_seconds
        with self._side.fork():
            source = cache.store.buffer.bytes
            self._context.kernels.fetch_pages(
                source, cache.pool.bytes, copies, self._slots.page_bytes, bus_counters
            )
        self._lane.post(CpuWork(x, chosen, self._class), served, sources)
        self._await_answer()
        self.fetch_seconds.append(max(int(bus_counters[Counters.BUS_NS]), 1) / 1e9 / experts)
        return self._lane.workers.busy_seconds - before

    def _await_answer(self) -> None:
        counters = self._context.counters
        for _ in range(_MOST_WAITS):
            self._lane.collect()
            self._side.join()
            if not counters[Counters.CPU_STALLED]:
                return
            counters[Counters.CPU_STALLED].zero_()
            counters[Counters.CPU_ANSWERED].sub_(1)  # so the same request is waited for again
        raise StartupError(
            f"the CPU lane gave no answer in {_MOST_WAITS * TIMEOUT_SECONDS:g} s: start with --cpu-threads 0"
        )


def measure_bus(context: MoEContext) -> float:
    """Bytes a second that the fetch lane brings. Overwrites the pool's first expert page."""
    store, seconds = context.cache.store, []
    slots = next(each for each in context.cache.classes if each.members.any())
    homes = store.homes[slots.members][: max(_BUS_TRIAL_BYTES // slots.page_bytes, 1)]
    pairs = np.column_stack((homes, np.zeros_like(homes)))
    copies = upload(np.append(len(homes), pairs), context.counters.device)
    for _ in range(_BUS_TRIALS):
        counters = torch.zeros_like(context.counters)
        context.kernels.fetch_pages(
            store.buffer.bytes, context.cache.pool.bytes, copies, slots.page_bytes, counters
        )
        seconds.append(max(int(counters[Counters.BUS_NS]), 1) / 1e9)
    return len(homes) * slots.page_bytes / statistics.median(seconds)


def measure_costs(lane: CpuLane, context: MoEContext) -> list[CpuCosts]:
    """By page class. Overwrites the pool's first expert page."""
    return [
        _measure_class(lane, context, number) if slots.members.any() else lane.costs[number]
        for number, slots in enumerate(context.cache.classes)
    ]


def _measure_class(lane: CpuLane, context: MoEContext, page_class: int) -> CpuCosts:
    layout, trials = context.cache.layout, _Trials(lane, context, page_class)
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
    fetch, page = statistics.median(trials.fetch_seconds), layout.classes[page_class]
    if page_class == 0:
        lane.fetch_seconds = fetch
    logger.info(
        "CPU lane: %d threads (%s) read experts at %.0f GB/s, beside the bus at %.0f GB/s",
        lane.workers.threads,
        lane.workers.instruction_set,
        page.nbytes / max(per_expert, 1e-9) / 1e9,
        page.nbytes / fetch / 1e9,
    )
    costs = CpuCosts((latency + HANDSHAKE_SECONDS) / fetch, per_expert / fetch, per_token / fetch)
    logger.debug("%s", costs)
    return costs
