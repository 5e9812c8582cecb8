"""The device's side of the disk tier: have the host put a layer's missing experts in RAM, and say where."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import CPU_STALLED, block_size, clock_ns
from rimuru.kernels.gpu.mailbox import acquire, release
from rimuru.kernels.operands import CacheTables, DiskMailbox


@triton.jit(do_not_specialize=["first"])
def _ask(
    counts: tl.tensor,
    table: tl.tensor,
    homes: tl.tensor,
    request: tl.tensor,
    done: tl.tensor,
    wanted: tl.tensor,
    answers: tl.tensor,
    sent: tl.tensor,
    counters: tl.tensor,
    first: tl.tensor,
    timeout_ns: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.arange(0, BLOCK)
    inside = index < EXPERTS
    count = tl.load(counts + index, mask=inside, other=0)
    missing = (count > 0) & (tl.load(table + first + index, mask=inside, other=0) < 0)
    stalled = tl.load(counters + CPU_STALLED)
    if (tl.sum(missing.to(tl.int32)) == 0) | (stalled != 0):
        return
    sequence = tl.load(sent) + 1
    tl.store(wanted + index, tl.where(missing, first + index, -1), mask=inside)
    tl.debug_barrier()  # which, with the release, orders every thread's part of the list before the flag
    release(request, sequence)
    tl.store(sent, sequence)

    deadline = clock_ns() + timeout_ns.to(tl.int64)
    answered = acquire(done) == sequence
    while (not answered) & (clock_ns() < deadline):
        answered = acquire(done) == sequence
    if answered:
        tl.store(homes + first + index, tl.load(answers + index, mask=missing, volatile=True), mask=missing)
    else:
        tl.store(counters + CPU_STALLED, 1)


def ask_for_homes(
    counts: Tensor, layer: int, cache: CacheTables, mailbox: DiskMailbox, timeout: float, counters: Tensor
) -> None:
    experts = len(counts)
    # One warp, so that all threads see the same answer.
    _ask[(1,)](
        counts, cache.table, cache.homes, *mailbox, counters, layer * experts, timeout * 1e9, experts,
        block_size(experts), num_warps=1,
    )  # fmt: skip
