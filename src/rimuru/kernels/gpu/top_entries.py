"""The best-scoring entries of each row, without sorting. One program takes one row.

It narrows down the least score that is chosen, two bits a pass, and then lists the entries that reach it.
"""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import Tokens

_LEAST = tl.constexpr(-(1 << 31))
_BLOCK = 4096  # two running counts of a block share a word


@triton.jit
def _ranks(scores: tl.tensor, entry: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores."""
    bits = tl.load(scores + entry, mask=entry < whole, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(entry < whole, bits ^ (bits >> 31 & 0x7FFFFFFF), _LEAST)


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

    # `reached` ranks are at least `bound`, and `beyond` are at least four steps more.
    bound, step = tl.full((), _LEAST, tl.int32), tl.full((), 1 << 30, tl.int32)
    reached, beyond = whole, tl.zeros((), tl.int32)
    while (step > 0) & (reached > MOST):
        low = bound + step
        middle = low + step
        high = middle + step
        from_low, from_middle, from_high = lane * 0, lane * 0, lane * 0
        for start in range(0, whole, BLOCK):
            rank = _ranks(scores, start + lane, whole)
            from_low += (rank >= low).to(tl.int32)
            from_middle += (rank >= middle).to(tl.int32)
            from_high += (rank >= high).to(tl.int32)
        a, b, c = tl.sum(from_low), tl.sum(from_middle), tl.sum(from_high)
        bound = tl.where(c >= MOST, high, tl.where(b >= MOST, middle, tl.where(a >= MOST, low, bound)))
        reached = tl.where(c >= MOST, c, tl.where(b >= MOST, b, tl.where(a >= MOST, a, reached)))
        beyond = tl.where(a < MOST, a, tl.where(b < MOST, b, tl.where(c < MOST, c, beyond)))
        step >>= 2

    room, betters, equals = MOST - beyond, tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in range(0, whole, BLOCK):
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
    """`scores` is float32, begins at the first of `rows`, and is read only where a row must choose."""
    block = min(block_size(scores.shape[1]), _BLOCK)
    _choose_entries[(len(rows),)](
        scores, tokens.positions, tokens.kv_pages, out.entries, out.lengths, rows.start, scores.stride(0),
        out.most_chosen, out.entry_tokens, block, num_warps=8,
    )  # fmt: skip
