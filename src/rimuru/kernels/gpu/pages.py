"""Copies of whole pages, by a list that lives on the device. The source may be pinned host memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import BUS_NS, COPIES_DONE, COPIES_PENDING, clock_ns, page_pointer
from rimuru.kernels.gpu.overlap import is_hopper_or_later
from rimuru.memory.geometry import PAGE_UNIT

_UNIT_WORDS = tl.constexpr(PAGE_UNIT // 4)
_CHUNK_WORDS = 8192
_WARPS = 8
_FETCH_PROGRAMS = 8  # enough reads in flight to fill the bus; more would only delay other traffic on it
_COPY_GRID = (64, 4)  # programs that share a page; pages at once

# A multiprocessor answers its loads in order, so one from the host holds up any product that runs there.
# Hopper's bulk copies go past that queue, through shared memory. The operands are source, target and bytes.
_BULK_PROGRAMS, _BULK_WORDS = 16, 4096
_BULK_PTX = tl.constexpr(
    "{ .reg .pred other, landed; .shared .align 128 .b8 staging[BYTES]; .shared .align 8 .b64 arrival;"
    " mov.u32 $0, %tid.x; setp.ne.u32 other, $0, 0; @other bra DONE;"
    " mbarrier.init.shared::cta.b64 [arrival], 1; fence.proxy.async.shared::cta;"
    " mbarrier.arrive.expect_tx.shared::cta.b64 _, [arrival], $3;"
    " cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [staging], [$1], $3, [arrival];"
    " WAIT: mbarrier.try_wait.parity.shared::cta.b64 landed, [arrival], 0; @!landed bra WAIT;"
    " cp.async.bulk.global.shared::cta.bulk_group [$2], [staging], $3;"
    " cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    " mbarrier.inval.shared::cta.b64 [arrival]; DONE: }".replace("BYTES", str(4 * _BULK_WORDS))
)


@triton.jit(do_not_specialize=["page_units"], do_not_specialize_on_alignment=["copies"])
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    copies: tl.tensor,
    page_units: tl.tensor,
    counters: tl.tensor,
    CHUNK: tl.constexpr,
    BULK: tl.constexpr,
) -> None:
    count = tl.load(copies).to(tl.int32)
    words = page_units * _UNIT_WORDS
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        started = clock_ns()
        read = page_pointer(source, tl.load(copies + 1 + 2 * index))
        write = page_pointer(target, tl.load(copies + 2 + 2 * index))
        for chunk in range(tl.program_id(0), tl.cdiv(words, CHUNK), tl.num_programs(0)):
            first = chunk * CHUNK
            if BULK:
                operands = [read + first, write + first, 4 * tl.minimum(words - first, CHUNK)]
                tl.inline_asm_elementwise(_BULK_PTX, "=&r,l,l,r", operands, tl.int32, False, 1)
            else:
                word = first + tl.arange(0, CHUNK)
                tl.store(write + word, tl.load(read + word, mask=word < words), mask=word < words)
        if counters is not None:
            leads = tl.program_id(0) == 0  # with a branch, the loop and its buffer would be compiled twice
            tl.atomic_add(counters + BUS_NS, clock_ns() - started, mask=leads, sem="relaxed")
            tl.atomic_add(counters + COPIES_PENDING, -1, mask=leads, sem="relaxed")
            tl.atomic_add(counters + COPIES_DONE, 1, mask=leads, sem="relaxed")


def _operands(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int) -> tuple[object, ...]:
    return source.view(torch.int32), target.view(torch.int32), copies, page_bytes // PAGE_UNIT


def copy_pages(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int) -> None:
    operands = _operands(source, target, copies, page_bytes)
    _copy[_COPY_GRID](*operands, None, _CHUNK_WORDS, False, num_warps=_WARPS)


def fetch_pages(source: Tensor, target: Tensor, copies: Tensor, page_bytes: int, counters: Tensor) -> None:
    operands = _operands(source, target, copies, page_bytes)
    if is_hopper_or_later():
        _copy[(_BULK_PROGRAMS, 1)](*operands, counters, _BULK_WORDS, True, num_warps=1)
    else:
        _copy[(_FETCH_PROGRAMS, 1)](*operands, counters, _CHUNK_WORDS, False, num_warps=_WARPS)
