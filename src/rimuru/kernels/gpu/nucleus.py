"""A draw from each row's nucleus, without sorting.

One pass over the whole card finds the token that wins with its noise. Then a row's program sums the mass of
those that rank above it. If that reaches top-p, the token lies outside, and the winner among those above is
tried instead, which happens about ln(1 / top-p) times.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks
from rimuru.kernels.reference.nucleus import MIXERS, Draws

_FIRST_BLOCK, _BLOCK, _THREAD_VALUES = 1024, 8192, 8
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, MIXERS)


@triton.jit
def _mixed(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * _FIRST_MIXER
    word = (word ^ word >> 16) * _SECOND_MIXER
    return word ^ word >> 16


@triton.jit
def _wait(column: tl.tensor, key: tl.tensor) -> tl.tensor:
    """An exponential variate, whose logarithm is minus the Gumbel noise. The small ones decide a draw."""
    word = _mixed(_mixed(column.to(tl.uint32) * _FIRST_MIXER ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform / 3))
    return tl.where(uniform < 0.01, series, -tl.log(1 - uniform))


@triton.jit
def _logits(row: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.load(row + column, mask=column < COLUMNS, other=-float("inf")).to(tl.float32)


@triton.jit
def _is_above(logit: tl.tensor, column: tl.tensor, bound: tl.tuple) -> tl.tensor:
    return (logit > bound[0]) | ((logit == bound[0]) & (column < bound[1]))


@triton.jit
def _sums(logit: tl.tensor, column: tl.tensor, draw: tl.tuple) -> tl.tensor:
    """Of score and noise. Never NaN."""
    peak, coldness, key = draw
    total = (logit - peak) * coldness - tl.log(_wait(column, key))
    return tl.where(total > -float("inf"), total, -float("inf"))


@triton.jit
def _best(sums: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(sums == tl.max(sums), tl.minimum(column, COLUMNS - 1), COLUMNS - 1))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "keys"])
def _block_winners(
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = _logits(logits + index.to(tl.int64) * COLUMNS, column, COLUMNS)
    draw = tl.max(logit), 1 / tl.load(temperatures + index), tl.load(keys + index)
    entry = index * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + entry, draw[0])
    tl.store(winners + entry, _best(_sums(logit, column, draw), column, COLUMNS))


@triton.jit
def _winner_above(
    row: tl.tensor, bound: tl.tuple, draw: tl.tuple, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    best, best_column = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = _logits(row, column, COLUMNS)
        total = _sums(logit, column, draw)
        wins = _is_above(logit, column, bound) & (total > best)
        best, best_column = tl.where(wins, total, best), tl.where(wins, column, best_column)
    return _best(best, best_column, COLUMNS)


@triton.jit
def _share_above(
    row: tl.tensor, bound: tl.tuple, draw: tl.tuple, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    peak, coldness, _ = draw
    above, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = _logits(row, column, COLUMNS)
        mass = tl.exp((logit - peak) * coldness)
        above += tl.where(_is_above(logit, column, bound), mass, 0.0)
        total += mass
    return tl.sum(above) / tl.sum(total)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ps", "keys"])
def _draw_from_nucleus(
    logits: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, top_p = logits + index.to(tl.int64) * COLUMNS, tl.load(top_ps + index)
    entry = index * BLOCKS + tl.minimum(tl.arange(0, BLOCK_B), BLOCKS - 1)
    draw = tl.max(tl.load(peaks + entry)), 1 / tl.load(temperatures + index), tl.load(keys + index)
    columns = tl.load(winners + entry)
    column = _best(_sums(_logits(row, columns, COLUMNS), columns, draw), columns, COLUMNS)
    # Each winner ranks above the last, so this ends. A share that is not a number ends it at once.
    is_outside = top_p < 1
    while is_outside:
        bound = tl.load(row + column).to(tl.float32), column
        share = _share_above(row, bound, draw, COLUMNS, BLOCK)
        is_outside = (share >= top_p) & (share > 0)
        if is_outside:
            column = _winner_above(row, bound, draw, COLUMNS, BLOCK)
    tl.store(tokens + index, column)


def draw_from_nucleus(logits: Tensor, draws: Draws) -> Tensor:
    logits, (rows, columns) = logits.contiguous(), logits.shape
    count, block = blocks(columns, _FIRST_BLOCK), min(block_size(columns), _BLOCK)
    peaks, winners = (logits.new_empty(rows, count, dtype=dtype) for dtype in (torch.float32, torch.int32))
    tokens, warps = logits.new_empty(rows, dtype=torch.int64), max(block // (32 * _THREAD_VALUES), 1)
    _block_winners[(rows, count)](
        logits, draws.temperature, draws.keys, peaks, winners, columns, _FIRST_BLOCK
    )
    _draw_from_nucleus[(rows,)](
        logits, peaks, winners, *draws, tokens, columns, count, block_size(count), block, num_warps=warps
    )
    return tokens
