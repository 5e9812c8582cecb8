"""The device's side of the CPU lane: post one layer's work, then wait for the answer.

Flags are plain release stores and acquire loads at system scope, since PCIe may offer no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import (
    CPU_ANSWERED,
    CPU_LANE,
    CPU_SENT,
    CPU_STALLED,
    CPU_WRITERS,
    clock_ns,
)
from rimuru.kernels.gpu.residual import row_launch
from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import CpuWork

_MAX_WRITERS = 32


@triton.jit
def release(flag: tl.tensor, value: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
        " @first st.release.sys.global.b32 [$1], $2; }",
        "=&r,l,r",
        [flag.to(tl.int64, bitcast=True), value],
        tl.int32,
        False,
        1,
    )


@triton.jit
def acquire(flag: tl.tensor) -> tl.tensor:
    address = flag.to(tl.int64, bitcast=True)
    return tl.inline_asm_elementwise(
        "ld.acquire.sys.global.b32 $0, [$1];", "=r,l", [address], tl.int32, False, 1
    )


class PostSizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int


@triton.jit
def post(
    letter: tl.tuple,
    tokens: tl.tensor,
    page_class: tl.tensor,
    lanes: tl.tensor,
    homes: tl.tensor,
    counters: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """The programs of a launch share out the tokens. `letter` is that of `post_operands`."""
    x, ids, request, posted_addresses, posted_ids, posted_x = letter
    EXPERTS: tl.constexpr = SIZES.experts
    TOP_K: tl.constexpr = SIZES.top_k
    HIDDEN: tl.constexpr = SIZES.hidden
    expert, choice = (
        tl.arange(0, triton.next_power_of_2(EXPERTS)),
        tl.arange(0, triton.next_power_of_2(TOP_K)),
    )
    column = tl.arange(0, triton.next_power_of_2(HIDDEN))
    on_cpu = tl.load(lanes + expert, mask=expert < EXPERTS, other=0) == CPU_LANE
    home = tl.load(homes + expert, mask=expert < EXPERTS)
    stalled = tl.load(counters + CPU_STALLED)
    if (tl.sum(on_cpu.to(tl.int32)) == 0) | (stalled != 0):
        return
    if tl.program_id(0) == 0:
        tl.store(posted_addresses + expert, tl.where(on_cpu, home, -1), mask=expert < EXPERTS)
        field = tl.arange(0, 2)
        tl.store(request + 1 + field, tl.where(field == 0, tokens, page_class))
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        chosen = tl.load(ids + token * TOP_K + choice, mask=choice < TOP_K)
        row = tl.load(x + token * HIDDEN + column, mask=column < HIDDEN)
        tl.store(posted_ids + token * TOP_K + choice, chosen, mask=choice < TOP_K)
        tl.store(posted_x + token * HIDDEN + column, row, mask=column < HIDDEN)

    # The last writer raises the flag. Barrier, counter and release order every writer's rows before it.
    tl.debug_barrier()
    last = tl.num_programs(0) == 1
    if not last:
        last = tl.atomic_add(counters + CPU_WRITERS, 1, sem="acq_rel", scope="sys") == tl.num_programs(0) - 1
    if last:
        tl.store(counters + CPU_WRITERS, 0)
        release(request, (tl.atomic_add(counters + CPU_SENT, 1, sem="relaxed") + 1).to(tl.int32))


@triton.jit(do_not_specialize=["tokens", "page_class"], do_not_specialize_on_alignment=["lanes", "homes"])
def _post(
    lanes: tl.tensor,
    homes: tl.tensor,
    counters: tl.tensor,
    letter: tl.tuple,
    tokens: tl.tensor,
    page_class: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    post(letter, tokens, page_class, lanes, homes, counters, SIZES)


@triton.jit
def _await(done: tl.tensor, counters: tl.tensor, timeout_ns: tl.tensor) -> None:
    sent = tl.load(counters + CPU_SENT)
    if sent != tl.load(counters + CPU_ANSWERED):
        deadline = clock_ns() + timeout_ns.to(tl.int64)
        answered = acquire(done) == sent.to(tl.int32)
        while (not answered) & (clock_ns() < deadline):
            answered = acquire(done) == sent.to(tl.int32)
        if not answered:
            tl.store(counters + CPU_STALLED, 1)
        tl.store(counters + CPU_ANSWERED, sent)


def post_operands(work: CpuWork, mailbox: Mailbox) -> tuple[tuple[Tensor, ...], int, int, PostSizes]:
    letter = (work.x, work.ids, mailbox.request, mailbox.addresses, mailbox.ids, mailbox.x)
    sizes = PostSizes(len(mailbox.addresses), work.ids.shape[1], work.x.shape[1])
    return letter, len(work.ids), work.page_class, sizes


def post_to_cpu(work: CpuWork, lanes: Tensor, homes: Tensor, mailbox: Mailbox, counters: Tensor) -> None:
    _post[(min(len(work.ids), _MAX_WRITERS),)](
        lanes,
        homes,
        counters,
        *post_operands(work, mailbox),
        num_warps=row_launch(work.x.shape[1])["num_warps"],
    )


def await_cpu(mailbox: Mailbox, timeout: float, counters: Tensor) -> None:
    _await[(1,)](mailbox.done, counters, timeout * 1e9, num_warps=1)
