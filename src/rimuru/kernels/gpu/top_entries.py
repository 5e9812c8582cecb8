"""The best-scoring entries of each row, without sorting. One program takes one row.

It narrows down the least score that is chosen, two bits a turn, and then lists the entries that reach it. The
search nearly always needs only the best few scores that each lane has seen, which stay in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size
from rimuru.kernels.gpu.overlap import overlapped, wait_then_admit
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import Tokens

_LEAST = tl.constexpr(-(1 << 31))
_KEPT = tl.constexpr(
    4
)  # by a lane. Choosing 512 scattered entries, one row in a thousand must search them all
_BLOCK = 4096  # two running counts of a block share a word


@triton.jit
def _ranks(scores: tl.tensor, entry: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores."""
    # Rows are padded to 16 scores, and a mask of whole runs lets a thread load several at once.
    bits = tl.load(scores + entry, mask=entry < tl.cdiv(whole, 16) * 16, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(entry < whole, bits ^ (bits >> 31 & 0x7FFFFFFF), _LEAST)


@triton.jit
def _best_of_lanes(scores: tl.tensor, whole: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Those that are kept, and the best of all that are not."""
    first = tl.full((BLOCK,), _LEAST, tl.int32)
    second, third, fourth, dropped = first, first, first, first
    for start in tl.range(0, whole, BLOCK, num_stages=3):
        rank = _ranks(scores, start + tl.arange(0, BLOCK), whole)
        dropped = tl.maximum(dropped, tl.minimum(fourth, rank))
        fourth = tl.maximum(fourth, tl.minimum(third, rank))
        third = tl.maximum(third, tl.minimum(second, rank))
        second = tl.maximum(second, tl.minimum(first, rank))
        first = tl.maximum(first, rank)
    return (first, second, third, fourth), tl.max(dropped)


@triton.jit
def _counted(
    counts: tl.tuple, rank: tl.tensor, low: tl.tensor, middle: tl.tensor, high: tl.tensor
) -> tl.tuple:
    return counts[0] + (rank >= low), counts[1] + (rank >= middle), counts[2] + (rank >= high)


@triton.jit
def _least_chosen(
    kept: tl.tuple, scores: tl.tensor, whole: tl.tensor, MOST: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Among the `kept` ranks, or else all. `reached` are at least `bound`, and `beyond` four steps more."""
    bound, step = tl.full((), _LEAST, tl.int32), tl.full((), 1 << 30, tl.int32)
    reached, beyond, none = whole, tl.zeros((), tl.int32), tl.zeros((BLOCK,), tl.int32)
    while (step > 0) & (reached > MOST):
        low = bound + step
        middle = low + step
        high = middle + step
        counts = none, none, none
        if kept is None:
            for start in range(0, whole, BLOCK):
                counts = _counted(
                    counts, _ranks(scores, start + tl.arange(0, BLOCK), whole), low, middle, high
                )
        else:
            for index in tl.static_range(_KEPT):
                counts = _counted(counts, kept[index], low, middle, high)
        a, b, c = tl.sum(counts[0]), tl.sum(counts[1]), tl.sum(counts[2])
        bound = tl.where(c >= MOST, high, tl.where(b >= MOST, middle, tl.where(a >= MOST, low, bound)))
        reached = tl.where(c >= MOST, c, tl.where(b >= MOST, b, tl.where(a >= MOST, a, reached)))
        beyond = tl.where(a < MOST, a, tl.where(b < MOST, b, tl.where(c < MOST, c, beyond)))
        step >>= 2
    return bound, beyond


@overlapped
@triton.jit(do_not_specialize=["first_row"])
def _choose_entries(
    scores: tl.tensor,
    positions: tl.tensor,
    kv_pages: tl.tensor,
    entries: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.tensor,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_then_admit()
    row, lane = first_row + tl.program_id(0), tl.arange(0, BLOCK)
    scores += tl.program_id(0).to(tl.int64) * STRIDE
    entries += row.to(tl.int64) * (MOST + 1)
    seen = tl.where(tl.load(kv_pages + row) >= 0, tl.load(positions + row) + 1, 0)
    whole = seen // ENTRY_TOKENS
    chosen = tl.minimum(whole, MOST)
    tl.store(lengths + row, chosen * ENTRY_TOKENS + seen % ENTRY_TOKENS)
    tl.store(entries + chosen, whole)
    if whole <= MOST:
        for start in range(0, whole, BLOCK):
            tl.store(entries + start + lane, start + lane, mask=start + lane < whole)
        return

    kept, dropped = _best_of_lanes(scores, whole, BLOCK)
    bound, beyond = _least_chosen(kept, scores, whole, MOST, BLOCK)
    if dropped >= bound:
        bound, beyond = _least_chosen(None, scores, whole, MOST, BLOCK)

    room, betters, equals = MOST - beyond, tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in tl.range(0, whole, BLOCK, num_stages=3):
        rank = _ranks(scores, start + lane, whole)
        better, equal = rank > bound, (rank == bound) & (start + lane < whole)
        both = better.to(tl.int32) + (equal.to(tl.int32) << 16)
        so_far, total = tl.cumsum(both, 0), tl.sum(both)
        tied = equals + (so_far >> 16)
        slot = betters + (so_far & 0xFFFF) + tl.minimum(tied, room) - 1
        tl.store(entries + slot, start + lane, mask=better | (equal & (tied <= room)))
        betters += total & 0xFFFF
        equals += total >> 16


def choose_entries(scores: Tensor, tokens: Tokens, rows: range, out: SelectedTokens) -> None:
    """`scores` is float32, begins at the first of `rows`, and has rows of a multiple of 16."""
    block = min(block_size(scores.shape[1]), _BLOCK)
    _choose_entries[(len(rows),)](
        scores, tokens.positions, tokens.kv_pages, out.entries, out.lengths, rows.start, scores.stride(0),
        out.most_chosen, out.entry_tokens, block, num_warps=8,
    )  # fmt: skip
