"""Copies of whole pages, by a list that lives on the device. The source may be pinned host memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import BUS_NS, COPIES_DONE, COPIES_PENDING, clock_ns, page_pointer
from rimuru.memory.geometry import PAGE_UNIT

_UNIT_WORDS = tl.constexpr(PAGE_UNIT // 4)
_CHUNK_WORDS = 8192
_WARPS = 8
_FETCH_PROGRAMS = 8  # enough reads in flight to fill the bus; more would only delay other traffic on it
_COPY_GRID = (64, 4)  # programs that share a page; pages at once


@triton.jit(do_not_specialize=["page_units"], do_not_specialize_on_alignment=["copies"])
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    copies: tl.tensor,
    page_units: tl.tensor,
    counters: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    count = tl.load(copies).to(tl.int32)
    words = page_units * _UNIT_WORDS
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        started = clock_ns()
        read = page_pointer(source, tl.load(copies + 1 + 2 * index))
        write = page_pointer(target, tl.load(copies + 2 + 2 * index))
        for chunk in range(tl.program_id(0), tl.cdiv(words, CHUNK), tl.num_programs(0)):
            word = chunk * CHUNK + tl.arange(0, CHUNK)
            tl.store(write + word, tl.load(read + word, mask=word < words), mask=word < words)
        if counters is not None:  # noqa: SIM102 (decided at compile time, unlike the next)
            if tl.program_id(0) == 0:
                tl.atomic_add(counters + BUS_NS, clock_ns() - started, sem="relaxed")
                tl.atomic_add(counters + COPIES_PENDING, -1, sem="relaxed")
                tl.atomic_add(counters + COPIES_DONE, 1, sem="relaxed")


def _launch(
    grid: tuple[int, int],
    source: Tensor,
    target: Tensor,
    copies: Tensor,
    page_bytes: int,
    counters: Tensor | None,
) -> None:
    words = (source.view(torch.int32), target.view(torch.int32))
    _copy[grid](*words, copies, page_bytes // PAGE_UNIT, counters, _CHUNK_WORDS, num_warps=_WARPS)


def copy_pages(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int) -> None:
    _launch(_COPY_GRID, source, target, copies, page_bytes, None)


def fetch_pages(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int, counters: Tensor) -> None:
    _launch((_FETCH_PROGRAMS, 1), source, target, copies, page_bytes, counters)
