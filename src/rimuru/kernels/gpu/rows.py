"""The device's side of a table on disk: ask for a step's rows, and later wait for them and take them."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import CPU_STALLED, blocks, clock_ns
from rimuru.kernels.gpu.mailbox import acquire, release
from rimuru.kernels.ngram_operands import RowMailbox

_BLOCK, _TAKEN_VALUES = 256, 1024


@triton.jit(do_not_specialize=["rows"])
def _request_rows(
    kv_pages: tl.tensor,
    rows: tl.tensor,
    request: tl.tensor,
    sent: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    live = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        live += (tl.load(kv_pages + row, mask=row < rows, other=-1) >= 0).to(tl.int32)
    tokens = tl.sum(live)
    if tokens > 0:
        tl.store(request + 1, tokens * HEADS)
        tl.debug_barrier()
        release(request, tl.atomic_add(sent, 1, sem="relaxed") + 1)


@triton.jit
def _await_rows(done: tl.tensor, sent: tl.tensor, counters: tl.tensor, timeout_ns: tl.tensor) -> None:
    if tl.load(counters + CPU_STALLED) == 0:
        number = tl.load(sent)
        deadline = clock_ns() + timeout_ns.to(tl.int64)
        answered = acquire(done) == number
        while (not answered) & (clock_ns() < deadline):
            answered = acquire(done) == number
        if not answered:
            tl.store(counters + CPU_STALLED, 1)


@triton.jit
def _take_rows(rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    tl.store(
        out + place, tl.load(rows + place, mask=column < WIDTH, cache_modifier=".cv"), mask=column < WIDTH
    )


def request_rows(kv_pages: Tensor, mailbox: RowMailbox) -> None:
    heads = mailbox.ids.shape[1]
    _request_rows[(1,)](kv_pages, len(kv_pages), mailbox.request, mailbox.sent, heads, _BLOCK, num_warps=1)


def await_rows(mailbox: RowMailbox, timeout: float, counters: Tensor) -> None:
    _await_rows[(1,)](mailbox.done, mailbox.sent, counters, timeout * 1e9, num_warps=1)


def take_rows(mailbox: RowMailbox, out: Tensor) -> None:
    """By DMA they would queue behind the stream lane's experts."""
    tokens, width = out.shape
    _take_rows[(tokens, blocks(width, _TAKEN_VALUES))](mailbox.rows, out, width, _TAKEN_VALUES)
