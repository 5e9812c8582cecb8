"""The start of each row's descending, stable order, without sorting the rest.

One pass finds the best of every block of columns. Then a row's program takes the best of those, again and
again, and each time reads only that block for its successor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks

_BLOCK, _BLOCKS_AT_ONCE = 256, 8
_NO_KEY = tl.constexpr(-(1 << 63))
_LAST_COLUMN = tl.constexpr(0x7FFF_FFFF)


@triton.jit
def _keys(row: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Distinct integers, which fall as the order goes on. The low half counts down with the column."""
    value = tl.load(row + column, mask=column < COLUMNS, other=0.0).to(tl.float32)
    bits = value.to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, -(bits & 0x7FFF_FFFF), bits)  # the two zeros are one
    return tl.where(column < COLUMNS, rank.to(tl.int64) << 32 | (_LAST_COLUMN - column), _NO_KEY)


@triton.jit
def _block_bests(
    logits: tl.tensor,
    bests: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    keys = _keys(logits + row * COLUMNS, block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], COLUMNS)
    tl.store(bests + row * BLOCKS + block, tl.max(keys, 1), mask=block < BLOCKS)


@triton.jit(do_not_specialize=["count"])
def _take_bests(
    logits: tl.tensor,
    bests: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_B)
    heads = tl.load(bests + row * BLOCKS + block, mask=block < BLOCKS, other=_NO_KEY)
    place = 0
    while place < count:
        best = tl.max(heads)
        column = _LAST_COLUMN - (best & _LAST_COLUMN).to(tl.int32)
        tl.store(columns + row * count + place, column)
        keys = _keys(logits + row * COLUMNS, column // BLOCK * BLOCK + tl.arange(0, BLOCK), COLUMNS)
        heads = tl.where(heads == best, tl.max(tl.where(keys < best, keys, _NO_KEY)), heads)
        place += 1


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    logits, (rows, length) = logits.contiguous(), logits.shape
    in_row = blocks(length, _BLOCK)
    bests, columns = (logits.new_empty(rows, size, dtype=torch.int64) for size in (in_row, count))
    sizes = length, in_row, _BLOCK
    _block_bests[(rows, blocks(in_row, _BLOCKS_AT_ONCE))](logits, bests, *sizes, _BLOCKS_AT_ONCE)
    _take_bests[(rows,)](logits, bests, columns, count, *sizes, block_size(in_row), num_warps=1)
    return logits.gather(1, columns), columns
