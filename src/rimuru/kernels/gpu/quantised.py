"""Products with quantised matrices, which are read as they lie and decoded in registers.

The weights are the left operand, which tensor cores take from registers, and the few tokens the right. Only
for a long prompt is a dense matrix written out, a piece at a time, since cuBLAS then wins that time back.
"""

from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.codecs import READS
from rimuru.kernels.gpu.codecs.read import Walk
from rimuru.kernels.gpu.common import INTERPRETED, block_size, blocks, finished
from rimuru.kernels.gpu.held import held_linear
from rimuru.kernels.gpu.overlap import overlapped, wait_then_admit
from rimuru.kernels.gpu.tiles import Tile, linear_tile
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.scratch import Scratch
from rimuru.quant.formats import MatrixLayout

_SECTOR_BYTES = tl.constexpr(32)  # what a cache miss brings
_ROW_THREADS = tl.constexpr(4)  # that hold a row of a tensor core's left operand
_LOOKUP_TOKENS, _LOOKUP_COLUMNS = 8, 256  # at most, for one program
_DECODED_ROWS = 32  # by one program
_DECODED_WEIGHTS = 1 << 24  # about so many are written out at a time


@cache
def reading(layout: MatrixLayout, tile: Tile) -> tuple[Walk, object] | tuple[None, None]:
    """A kernel's WALK and READ. They are two arguments so that Triton's cache sees the function's source."""
    if not layout.format.quantised:
        return None, None
    read = READS[layout.format.code]
    walk = read.walk(layout, tile.k)
    # Hopper's wider products take their tokens from shared memory, in an order that is not cheap to change.
    dealt = 0 < walk.piece < walk.run and layout.dtype != "float32" and (tile.m < 16 or tile.splits > 1)
    stretches = min(_ROW_THREADS.value, walk.run // walk.piece) if dealt else 1
    return replace(walk, splits=tile.splits, stretches=stretches), read.weights


@triton.jit
def _prefetch_rows(first: tl.tensor, row: tl.tensor, ROW_BYTES: tl.constexpr) -> None:
    """Scales are too narrow for the loop to load ahead, so each new sector of them would stall it."""
    if not INTERPRETED and ROW_BYTES > _SECTOR_BYTES:
        sector = tl.arange(0, triton.next_power_of_2(ROW_BYTES // _SECTOR_BYTES + 2))[None, :]
        address = first + row[:, None] * ROW_BYTES + tl.minimum(sector * _SECTOR_BYTES, ROW_BYTES - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1]; mov.b32 $0, 0;", "=r,l", [address.to(tl.int64)], tl.int32, False, 1
        )


@triton.jit
def _dealt_columns(WALK: tl.constexpr) -> tl.tensor:
    """Tensor cores give a row's columns to its threads in turn, a few neighbours at a time. A product may
    take them in any order, and in this one each thread keeps to one stretch of the run."""
    column = tl.arange(0, WALK.run)
    if WALK.stretches > 1:
        TURN: tl.constexpr = _ROW_THREADS * WALK.neighbours
        WIDTH: tl.constexpr = TURN // WALK.stretches
        stretch = column % TURN // WIDTH * (WALK.run // WALK.stretches)
        column = tl.max_contiguous(
            tl.multiple_of(stretch + column // TURN * WIDTH + column % WIDTH, WIDTH), WIDTH
        )
    return column


@triton.jit
def _dealt(weights: tl.tensor, WALK: tl.constexpr) -> tl.tensor:
    """In the order of `_dealt_columns`."""
    if WALK.stretches > 1:
        TURN: tl.constexpr = _ROW_THREADS * WALK.neighbours
        SHAPE: tl.constexpr = (weights.shape[0], WALK.stretches, WALK.run // TURN, TURN // WALK.stretches)
        weights = tl.reshape(tl.permute(tl.reshape(weights, SHAPE), (0, 2, 1, 3)), weights.shape)
    return weights


@triton.jit
def quantised_product(
    inputs: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    weight_row: tl.tensor,
    WALK: tl.constexpr,
    READ: tl.constexpr,
) -> tl.tensor:
    """`inputs` points at each token's row, which is read if it is `live`. Gives [tokens, weight rows].

    With several splits, each warp takes its own columns of all the rows, and their sums are added at the end.
    """
    RUN: tl.constexpr = WALK.run
    RUNS: tl.constexpr = WALK.runs
    SPLITS: tl.constexpr = WALK.splits
    ROWS: tl.constexpr = weight_row.shape[0]
    base = matrix.to(tl.pointer_type(tl.uint8))
    _prefetch_rows(base + WALK.narrow_at, weight_row, WALK.narrow_bytes)
    own_run, own_column = tl.zeros((ROWS,), tl.int32), _dealt_columns(WALK)[:, None]
    inputs, live = inputs[None, :], live[None, :]
    result = tl.zeros((ROWS, inputs.shape[1]), tl.float32)
    if SPLITS > 1:
        own_run = tl.arange(0, SPLITS * ROWS) // ROWS * RUNS
        weight_row = tl.reshape(tl.broadcast_to(weight_row[None, :], (SPLITS, ROWS)), (SPLITS * ROWS,))
        own_column = tl.arange(0, SPLITS)[:, None, None] * (RUNS * RUN) + own_column[None, :, :]
        inputs, live = inputs[None, :, :], live[None, :, :]
        result = tl.zeros((SPLITS, ROWS, inputs.shape[2]), tl.float32)
    for step in range(WALK.padded_columns // (SPLITS * RUNS * RUN)):
        for run in tl.static_range(RUNS):
            first = step * (SPLITS * RUNS) + run
            weights = _dealt(READ(base, weight_row, first + own_run, WALK, inputs.dtype.element_ty), WALK)
            if SPLITS > 1:
                weights = tl.reshape(weights, (SPLITS, ROWS, RUN))
            column, wanted = first * RUN + own_column, live
            if WALK.columns < WALK.padded_columns:
                wanted &= column < WALK.columns
            x = tl.load(inputs + column, mask=wanted, other=0.0)
            result = tl.dot(weights, x, result, input_precision="ieee")
        result = finished(result)
    if SPLITS > 1:
        result = tl.sum(result, 0)
    return tl.trans(result * WALK.gain)


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def _linear(
    inputs: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    N: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_then_admit()
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    result = quantised_product(inputs + token * WALK.columns, token < tokens, matrix, row % N, WALK, READ)
    if bias is not None:
        result += tl.load(bias + row % N).to(tl.float32)[None, :]
    inside = (token < tokens)[:, None] & (row < N)[None, :]
    tl.store(out + token[:, None] * OUT_STRIDE + row[None, :], result, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _rows(
    ids: tl.tensor,
    sampled: tl.tensor,
    matrix: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    known = tl.load(ids + token, mask=token < tokens, other=0).to(tl.int64)
    known = tl.where(known < 0, tl.load(sampled - known - 1, mask=known < 0), known)
    values = READ(matrix, known, tl.full((BLOCK,), tl.program_id(1), tl.int32), WALK, out.dtype.element_ty)
    column = tl.program_id(1) * WALK.run + tl.arange(0, WALK.run)
    inside = (token < tokens)[:, None] & (column < WALK.columns)[None, :]
    if order is not None:
        column = tl.load(order + column, mask=column < WALK.columns)
    tl.store(out + token[:, None] * WALK.columns + column[None, :], values * WALK.gain, mask=inside)


@triton.jit(do_not_specialize=["first", "count"])
def _decode_rows(
    matrix: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, run = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.full((BLOCK,), tl.program_id(0), tl.int32)
    values = READ(matrix, first + tl.minimum(row, count - 1), run, WALK, out.dtype.element_ty)
    column = tl.program_id(0) * WALK.run + tl.arange(0, WALK.run)[None, :]
    inside = (row < count)[:, None] & (column < WALK.columns)
    tl.store(out + row[:, None] * WALK.columns + column, values * WALK.gain, mask=inside)


def quantised_rows(ids: Tensor, sampled: Tensor, matrix: Matrix, out: Tensor) -> None:
    """`matrix` may be in pinned host memory."""
    layout, read = matrix.layout, READS[matrix.layout.format.code]
    walk, order = read.walk(layout, _LOOKUP_COLUMNS), matrix.order if layout.format.ordered else None
    _rows[(blocks(len(ids), _LOOKUP_TOKENS), walk.padded_columns // walk.run)](
        ids, sampled, matrix.bytes, order, out, len(ids), walk, read.weights, _LOOKUP_TOKENS, num_warps=1
    )


def _decoded_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    layout, read = matrix.layout, READS[matrix.layout.format.code]
    walk = read.walk(layout, _LOOKUP_COLUMNS)
    most_rows = min(layout.rows, block_size(_DECODED_WEIGHTS // layout.columns))
    decoded = scratch.take(x.dtype, most_rows, layout.columns)
    for first in range(0, layout.rows, most_rows):
        count = min(most_rows, layout.rows - first)
        _decode_rows[(walk.padded_columns // walk.run, blocks(count, _DECODED_ROWS))](
            matrix.bytes, decoded, first, count, walk, read.weights, _DECODED_ROWS
        )
        rows, weights = slice(first, first + count), decoded[:count].T
        if bias is None:
            torch.mm(x, weights, out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, weights, out=out[:, rows])


def tiled_linear(
    x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor, walk: Walk | None, read: object, tile: Tile
) -> None:
    tokens, rows = out.shape
    _linear[(blocks(rows, tile.n), blocks(tokens, tile.m))](
        x, matrix, bias, out, tokens, out.stride(0), rows, walk, read, tile.m, tile.n, **tile.options
    )


def quantised_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    layout = matrix.layout
    with scratch.scope():
        if layout.format.ordered:
            x = torch.index_select(x, 1, matrix.order, out=scratch.take(x.dtype, *x.shape))
        if held_linear(x, matrix.bytes, layout, bias, out):
            return
        if (tile := linear_tile(len(x), x.dtype, layout)) is None:
            _decoded_linear(x, matrix, bias, out, scratch)
            return
        walk, read = reading(layout, tile)
        tiled_linear(x, matrix.bytes, bias, out, walk, read, tile)
