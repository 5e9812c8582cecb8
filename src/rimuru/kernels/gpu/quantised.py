"""Products with quantised matrices, which are read as they lie and never written out in a wider type.

The weights are the left operand, which tensor cores take from registers, and the few tokens the right.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.codecs import READS
from rimuru.kernels.gpu.codecs.read import Walk
from rimuru.kernels.gpu.common import INTERPRETED, blocks
from rimuru.kernels.gpu.tiles import linear_tile
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.scratch import Scratch
from rimuru.quant.formats import MatrixLayout

_SECTOR_BYTES = tl.constexpr(32)  # what a cache miss brings
_LOOKUP_TOKENS, _LOOKUP_COLUMNS = 8, 256  # at most, for one program


@cache
def reading(layout: MatrixLayout, most_columns: int) -> tuple[Walk, object] | tuple[None, None]:
    """A kernel's WALK and READ. They are two arguments so that Triton's cache sees the function's source."""
    if not layout.format.quantised:
        return None, None
    read = READS[layout.format.code]
    return read.walk(layout, most_columns), read.weights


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
def _finished(product: tl.tensor) -> tl.tensor:
    """On Hopper, Triton leaves products running from one step of a loop into the next, which then decodes
    over the registers that they still read. Any other use of the result makes it wait for them."""
    if not INTERPRETED:
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], product.dtype, True, 1)
    return product


@triton.jit
def quantised_product(
    inputs: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    weight_row: tl.tensor,
    WALK: tl.constexpr,
    READ: tl.constexpr,
) -> tl.tensor:
    """`inputs` points at each token's row, which is read if it is `live`. Gives [tokens, weight rows]."""
    RUN: tl.constexpr = WALK.run
    RUNS: tl.constexpr = WALK.runs
    base = matrix.to(tl.pointer_type(tl.uint8))
    _prefetch_rows(base + WALK.narrow_at, weight_row, WALK.narrow_bytes)
    result = tl.zeros((weight_row.shape[0], inputs.shape[0]), tl.float32)
    for step in range(WALK.padded_columns // (RUN * RUNS)):
        for run in tl.static_range(RUNS):
            weights = READ(base, weight_row, step * RUNS + run, WALK, inputs.dtype.element_ty)
            column, wanted = (step * RUNS + run) * RUN + tl.arange(0, RUN)[:, None], live[None, :]
            if WALK.columns < WALK.padded_columns:
                wanted &= column < WALK.columns
            x = tl.load(inputs[None, :] + column, mask=wanted, other=0.0)
            result = tl.dot(weights, x, result, input_precision="ieee")
        result = _finished(result)
    return tl.trans(result)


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
    values = READ(matrix, known, tl.program_id(1), WALK, out.dtype.element_ty)
    column = tl.program_id(1) * WALK.run + tl.arange(0, WALK.run)
    inside = (token < tokens)[:, None] & (column < WALK.columns)[None, :]
    if order is not None:
        column = tl.load(order + column, mask=column < WALK.columns)
    tl.store(out + token[:, None] * WALK.columns + column[None, :], values, mask=inside)


def quantised_rows(ids: Tensor, sampled: Tensor, matrix: Matrix, out: Tensor) -> None:
    """`matrix` may be in pinned host memory."""
    layout, read = matrix.layout, READS[matrix.layout.format.code]
    walk, order = read.walk(layout, _LOOKUP_COLUMNS), matrix.order if layout.format.ordered else None
    _rows[(blocks(len(ids), _LOOKUP_TOKENS), walk.padded_columns // walk.run)](
        ids, sampled, matrix.bytes, order, out, len(ids), walk, read.weights, _LOOKUP_TOKENS, num_warps=1
    )


def quantised_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    layout, tile = matrix.layout, linear_tile(len(x), x.dtype, matrix.layout.format)
    with scratch.scope():
        if layout.format.ordered:
            x = torch.index_select(x, 1, matrix.order, out=scratch.take(x.dtype, *x.shape))
        _linear[(blocks(layout.rows, tile.n), blocks(len(x), tile.m))](
            x, matrix.bytes, bias, out, len(x), out.stride(0), layout.rows, *reading(layout, tile.k),
            tile.m, tile.n, **tile.options,
        )  # fmt: skip
