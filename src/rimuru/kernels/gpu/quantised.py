"""Products with quantised matrices, which are read as they lie and never written out in a wider type.

The weights are the left operand, which tensor cores take from registers, and the few tokens the right.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.codes import Recipe, decode, recipe
from rimuru.kernels.gpu.common import INTERPRETED, blocks
from rimuru.kernels.gpu.tiles import linear_tile
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.scratch import Scratch
from rimuru.quant.formats import BLOCK_WORDS, CODE_BITS, MatrixLayout

_BLOCK_WORDS = tl.constexpr(BLOCK_WORDS)
_SECTOR_BYTES = tl.constexpr(32)  # what a cache miss brings


@dataclass(frozen=True)  # Triton would take a nested tuple apart
class CodeReading:
    """How a kernel walks through a matrix's rows. Offsets are in bytes from the matrix's start."""

    bits: int
    integer: bool
    columns: int
    padded_columns: int
    group: int
    groups: int
    scale_bytes: int
    scales_at: int
    zeros_at: int  # 0 where there are none
    run: int  # codes that are loaded at once: one block, or several that share a scale
    runs: int  # in a step of the loop
    recipes: tuple[Recipe, ...]  # by plane


@cache
def reading(layout: MatrixLayout, most_codes: int) -> CodeReading:
    """`most_codes` bounds a step of the loop."""
    code, bits, columns = layout.format.code, CODE_BITS[layout.format.code], layout.padded_columns
    run = max(math.gcd(layout.group, columns, most_codes), BLOCK_WORDS * 16 // bits)
    return CodeReading(
        bits=bits,
        integer=code.startswith("int"),
        columns=layout.columns,
        padded_columns=columns,
        group=layout.group,
        groups=layout.groups,
        scale_bytes=getattr(torch, layout.scale_type).itemsize,
        scales_at=layout.scales_at,
        zeros_at=layout.zeros_at if layout.format.zeros else 0,
        run=run,
        runs=max(count for count in range(1, max(most_codes // run, 1) + 1) if columns // run % count == 0),
        recipes=tuple(
            recipe(code, bits, layout.format.zeros, plane, layout.dtype) for plane in range(16 // bits)
        ),
    )


@triton.jit
def _scale_and_zero(
    base: tl.tensor, entry: tl.tensor, READING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    scales = base + READING.scales_at
    if READING.scale_bytes == 1:
        scale = (tl.load(scales + entry).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif READING.scale_bytes == 4:
        scale = tl.load(scales.to(tl.pointer_type(tl.float32)) + entry)
    else:
        scale = tl.load(scales.to(tl.pointer_type(DTYPE)) + entry).to(tl.float32)
    if READING.zeros_at:
        zero = tl.load(base + READING.zeros_at + entry).to(tl.float32)
    else:
        zero = tl.full(entry.shape, 1 << READING.bits - 1, tl.float32)
    return scale[:, None], zero[:, None]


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
def _run_of_weights(
    words: tl.tensor,
    base: tl.tensor,
    weight_row: tl.tensor,
    first: tl.tensor,
    READING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, run], from column `first`. Every code stays in the thread that holds its word."""
    ROWS: tl.constexpr = words.shape[0]
    RUN: tl.constexpr = READING.run
    entry = weight_row * READING.groups + (first // READING.group if READING.groups > 1 else 0)
    scale, zero = _scale_and_zero(base, entry, READING, DTYPE)
    even, odd = decode(words, scale, zero, 0, READING, DTYPE), decode(words, scale, zero, 1, READING, DTYPE)
    if READING.bits == 4:
        if READING.group % RUN:  # the block's second half has its own scale
            entry = weight_row * READING.groups + (first + RUN // 2) // READING.group
            scale, zero = _scale_and_zero(base, entry, READING, DTYPE)
        even = tl.join(even, decode(words, scale, zero, 2, READING, DTYPE))
        odd = tl.join(odd, decode(words, scale, zero, 3, READING, DTYPE))
    PLANES: tl.constexpr = 16 // READING.bits
    planes = tl.reshape(tl.join(even, odd), (ROWS, RUN // PLANES // _BLOCK_WORDS, _BLOCK_WORDS, PLANES))
    return tl.reshape(tl.permute(planes, (0, 1, 3, 2)), (ROWS, RUN))


@triton.jit
def _finished(product: tl.tensor) -> tl.tensor:
    """On Hopper, Triton leaves products running from one step of a loop into the next, which then decodes
    over the registers that they still read. Any other use of the result makes it wait for them."""
    if not INTERPRETED:
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], product.dtype, True, 1)
    return product


@triton.jit
def quantised_product(
    inputs: tl.tensor, live: tl.tensor, matrix: tl.tensor, weight_row: tl.tensor, READING: tl.constexpr
) -> tl.tensor:
    """`inputs` points at each token's row, which is read if it is `live`. Gives [tokens, weight rows]."""
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    PLANES: tl.constexpr = 16 // READING.bits
    RUN: tl.constexpr = READING.run
    RUNS: tl.constexpr = READING.runs
    base, codes = matrix.to(tl.pointer_type(tl.uint8)), matrix.to(tl.pointer_type(tl.int16))
    codes += weight_row[:, None] * (READING.padded_columns // PLANES) + tl.arange(0, RUN // PLANES)[None, :]
    _prefetch_rows(base + READING.scales_at, weight_row, READING.groups * READING.scale_bytes)
    result = tl.zeros((weight_row.shape[0], inputs.shape[0]), tl.float32)
    for step in range(READING.padded_columns // (RUN * RUNS)):
        for run in tl.static_range(RUNS):
            first = (step * RUNS + run) * RUN
            words = tl.load(codes + (step * RUNS + run) * (RUN // PLANES))
            column, wanted = first + tl.arange(0, RUN)[:, None], live[None, :]
            if READING.columns < READING.padded_columns:
                wanted &= column < READING.columns
            x = tl.load(inputs[None, :] + column, mask=wanted, other=0.0)
            weights = _run_of_weights(words, base, weight_row, first, READING, DTYPE)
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
    READING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    result = quantised_product(inputs + token * READING.columns, token < tokens, matrix, row % N, READING)
    if bias is not None:
        result += tl.load(bias + row % N).to(tl.float32)[None, :]
    inside = (token < tokens)[:, None] & (row < N)[None, :]
    tl.store(out + token[:, None] * OUT_STRIDE + row[None, :], result, mask=inside)


def quantised_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    layout, tile = matrix.layout, linear_tile(len(x), x.dtype, matrix.layout.format)
    with scratch.scope():
        if layout.format.ordered:
            x = torch.index_select(x, 1, matrix.order, out=scratch.take(x.dtype, *x.shape))
        _linear[(blocks(layout.rows, tile.n), blocks(len(x), tile.m))](
            x, matrix.bytes, bias, out, len(x), out.stride(0), layout.rows, reading(layout, tile.k),
            tile.m, tile.n, **tile.options,
        )  # fmt: skip
