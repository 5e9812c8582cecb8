"""Copies of whole pages, by a list that lives on the device."""

import time

from torch import Tensor

from rimuru.kernels.operands import Counters
from rimuru.memory.geometry import PAGE_UNIT


def copy_pages(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int) -> None:
    """`source` and `target` are bytes, and `copies` is a copy list in which no page is read and written."""
    for read, write in copies[1 : 1 + 2 * int(copies[0])].view(-1, 2).tolist():
        target[write * PAGE_UNIT :][:page_bytes].copy_(source[read * PAGE_UNIT :][:page_bytes])


def fetch_pages(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int, counters: Tensor) -> None:
    """`copy_pages` for a list that `plan_misses` made. It leaves the device's cores to other kernels."""
    if count := int(copies[0]):
        started = time.perf_counter_ns()
        copy_pages(source, target, copies, page_bytes)
        counters[Counters.BUS_NS] += time.perf_counter_ns() - started
        counters[Counters.COPIES_PENDING] -= count
        counters[Counters.COPIES_DONE] += count
