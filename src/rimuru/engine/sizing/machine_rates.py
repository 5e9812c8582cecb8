"""This machine's rates for the cost model, measured in a fraction of a second before the pool is made."""

import math
import statistics
from collections.abc import Callable

import torch

from rimuru.experts.lanes.cpu import CpuLane
from rimuru.kernels.streams import Marker
from rimuru.scheduler.policy.costs import DENSE_SHARE, Rates
from rimuru.utils.units import MIB

# Without a GPU only their proportions matter, since steps that have run correct the scale. Constants keep
# the choice of lanes the same from run to run.
CPU_RATES = Rates(gpu_read=20e9, gpu_flops=200e9, bus=10e9, cpu_read=0, cpu_flops=0, host_read=math.inf)

_COPY_BYTES = 128 * MIB  # more than any card's cache
_MATRIX_SIDE = 4096
_TRIALS = 5


def measure_rates(device: torch.device, bus: float, lane: CpuLane | None, expert_weights: int) -> Rates:
    """`bus` is the fetch lane's rate alone."""
    source, target = torch.empty(2, _COPY_BYTES, dtype=torch.uint8, device=device)
    read = 2 * _COPY_BYTES / _seconds(lambda: target.copy_(source), device)
    left, right, out = (
        source.view(torch.bfloat16)[: 3 * _MATRIX_SIDE**2].normal_().view(3, _MATRIX_SIDE, _MATRIX_SIDE)
    )
    flops = 2 * _MATRIX_SIDE**3 / _seconds(lambda: torch.mm(left, right, out=out), device) / DENSE_SHARE
    if lane is None:
        return Rates(gpu_read=read, gpu_flops=flops, bus=bus, cpu_read=0, cpu_flops=0, host_read=math.inf)
    # The commonest page class's costs are in fetch times, and were measured with both at work.
    _, per_expert, per_token = (max(cost, 1e-6) * lane.fetch_seconds for cost in lane.costs[0])
    return Rates(
        gpu_read=read,
        gpu_flops=flops,
        bus=bus,
        cpu_read=lane.expert_bytes / per_expert,
        cpu_flops=2 * expert_weights / per_token,
        host_read=max(lane.expert_bytes * (1 / per_expert + 1 / lane.fetch_seconds), bus),
    )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    work()
    marks = [Marker(device)]
    for _ in range(_TRIALS):
        work()
        marks.append(Marker(device))
    marks[-1].wait()
    return max(statistics.median(map(Marker.seconds_since, marks[1:], marks)), 1e-9)
