"""Measures rates with plain copies and reads. `python -m rimuru.bench.rate_probe DEVICE` prints them."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from rimuru.bench.rates import ProbedRates
from rimuru.kernels import native
from rimuru.kernels.pinned import HostBuffer
from rimuru.quant.formats import PageLayout
from rimuru.utils.host_cpus import usable_cpus
from rimuru.utils.units import GIB, MIB

_DEVICE_BYTES = 512 * MIB
# Of each of two buffers: multiples of the device's. The first is well beyond any last-level cache.
HOST_SIZES = (2 * GIB, GIB, 512 * MIB)
_SECONDS = 0.4  # of each measurement


class _Copies:
    """Copies that run on the GPU while the caller goes on."""

    def __init__(self, target: Tensor, source: Tensor, count: int) -> None:
        pieces = source.split(len(target))
        self._bytes = count * len(target)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._start.record()
        for n in range(count):
            target.copy_(pieces[n % len(pieces)], non_blocking=True)
        self._end.record()

    def done(self) -> bool:
        return self._end.query()

    def rate(self) -> float:
        self._end.synchronize()
        return self._bytes / self._start.elapsed_time(self._end) * 1000


def _copy_count(target: Tensor, source: Tensor) -> int:
    """How many copies take `_SECONDS`, within what CUDA queues without blocking."""
    _Copies(target, source, 1).rate()  # the first copy pays for setting up
    return min(256, math.ceil(_Copies(target, source, 2).rate() * _SECONDS / len(target)))


def _read_until(read: Callable[[], float], done: Callable[[], bool]) -> float:
    rates = [read()]
    while not done():
        rates.append(read())
    # A pass waits for its slowest thread, so one that is descheduled spoils it. The last pass outlasted
    # whatever ran beside it.
    return max(rates[:-1] or rates)


@contextmanager
def _host_bytes(size: int, pinned: bool) -> Iterator[Tensor]:
    with closing(HostBuffer(size)) as buffer:
        buffer.bytes.fill_(1)  # untouched pages would all be one shared page of zeros
        if pinned:
            buffer.pin()
        yield buffer.bytes


def probe(device: str, host_size: int = HOST_SIZES[0]) -> ProbedRates:
    rates = ProbedRates()
    on_gpu = device != "cpu" and torch.cuda.is_available()
    with ExitStack() as stack:
        if on_gpu:
            torch.cuda.set_device(int(device.partition(":")[2] or 0))
            target, source = (torch.empty(_DEVICE_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
            pinned = stack.enter_context(_host_bytes(host_size, pinned=True))
            bus_copies = partial(_Copies, target, pinned, _copy_count(target, pinned))
            rates = ProbedRates(
                gpu=torch.cuda.get_device_name(),
                bus=bus_copies().rate(),
                # Such a copy reads each byte and writes it.
                device_memory=2 * _Copies(target, source, _copy_count(target, source)).rate(),
            )
        if reason := native.unavailable_reason():
            print(f"The CPU's read rate is not measured: {reason}", file=sys.stderr)
            return rates
        # Beside a GPU, the server and the engine's loop take a core each.
        threads = max(1, usable_cpus() - 2) if on_gpu else usable_cpus()
        host = stack.enter_context(_host_bytes(host_size, pinned=False))
        workers = native.ExpertWorkers(
            threads, pages=[PageLayout(256, 256, "bfloat16")], num_experts=1, top_k=1, max_tokens=1
        )
        read = partial(stack.enter_context(closing(workers)).read_rate, host)
        deadline = time.perf_counter() + _SECONDS
        rates = replace(
            rates, cpu_threads=threads, cpu=_read_until(read, lambda: time.perf_counter() > deadline)
        )
        if on_gpu:
            copies = bus_copies()
            rates = replace(
                rates, cpu_beside_bus=_read_until(read, copies.done), bus_beside_cpu=copies.rate()
            )
    return rates


if __name__ == "__main__":
    print(json.dumps(asdict(probe(sys.argv[1]))))
