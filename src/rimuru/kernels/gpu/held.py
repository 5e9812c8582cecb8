"""One token's product with rows that a program holds whole in its registers, without tensor cores.

All of a program's loads are in flight at once, and it can make them before it waits for the token.
"""

import math
from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.codecs import READS
from rimuru.kernels.gpu.codecs.read import Walk
from rimuru.kernels.gpu.common import block_size, blocks, silu
from rimuru.kernels.gpu.overlap import admit_next, await_earlier, overlapped
from rimuru.quant.formats import MatrixLayout

_RUN, _MOST_COLUMNS = 256, 1 << 14
_WARPS, _LEAST_PROGRAMS, _LEAST_WEIGHTS = 4, 256, 4096  # the last for one program
_MOST_DECODED = 1 << 25  # weights: beyond these, arithmetic counts for more than latency
_PACKED_RUN, _PACKED_LOADS = 128, 4  # the second at most
_SMALL_WEIGHTS = 1 << 20  # in a plain matrix that each of a few tokens may read for itself


@dataclass(frozen=True)
class Hold:
    """A program's share of a matrix."""

    rows: int
    runs: int  # of each row, in one load
    loads: int
    warps: int


@triton.jit
def plain_weights(
    base: tl.tensor, row: tl.tensor, run: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    first = base.to(tl.pointer_type(DTYPE)) + row * WALK.columns + run * WALK.run
    return tl.load(first[:, None] + tl.arange(0, WALK.run)[None, :], eviction_policy="evict_first")


def plain_walk(columns: int, most_columns: int) -> Walk:
    return Walk(columns, columns, math.gcd(columns, most_columns), 1, 0, 0)


@cache
def holding(layout: MatrixLayout, products: int) -> tuple[Hold, Walk, object] | None:
    """A kernel's HOLD, WALK and READ, for so many products at once. None where tensor cores do better."""
    weights = layout.rows * layout.columns
    if layout.columns > _MOST_COLUMNS or weights >= 1 << 31:
        return None
    if layout.format.lossless:
        return _holding_packed(layout)
    if layout.format.quantised:
        codec = READS[layout.format.code]
        walk, read, per_thread, per_load = codec.walk(layout, _RUN), codec.weights, 128, 32
        if not codec.decodes_cheaply or products * weights > _MOST_DECODED:
            return None
    else:
        walk, read, per_thread, per_load = plain_walk(layout.columns, _RUN), plain_weights, 64, 8
    runs = walk.padded_columns // walk.run
    at_once = block_size(runs)
    while -runs % at_once > runs // 8:
        at_once //= 2
    loads, width = blocks(runs, at_once), at_once * walk.run
    wanted = max(products * layout.rows // _LEAST_PROGRAMS, _LEAST_WEIGHTS // (loads * width))
    # A thread takes `per_load` weights of a load or more, since codecs decode neighbouring words in pairs.
    rows = max(min(wanted, 32 * _WARPS * per_thread // (loads * width)), 32 * per_load // width, 2)
    rows = 1 << rows.bit_length() - 1
    warps = max(block_size(blocks(rows * loads * width, 32 * per_thread)), _WARPS)
    return Hold(rows, at_once, loads, min(warps, rows * width // (32 * per_load))), walk, read


def _holding_packed(layout: MatrixLayout) -> tuple[Hold, Walk, object]:
    """Each thread keeps to one row, of which it takes 32 weights a load."""
    codec = READS[layout.format.code]
    walk = codec.walk(layout, _PACKED_RUN)
    runs = walk.padded_columns // walk.run
    at_once = block_size(blocks(runs, _PACKED_LOADS))
    row_threads = at_once * walk.run // 32
    rows = max(32 * _WARPS // row_threads, 2)
    return Hold(rows, at_once, blocks(runs, at_once), rows * row_threads // 32), walk, codec.held


@triton.jit
def _weights(
    matrix: tl.tensor,
    row: tl.tensor,
    HOLD: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A load that passes the end of a row repeats its last run."""
    RUNS: tl.constexpr = WALK.padded_columns // WALK.run
    AT_ONCE: tl.constexpr = HOLD.runs
    own, held = tl.arange(0, row.shape[0]) % AT_ONCE, ()
    for first in tl.static_range(0, RUNS, AT_ONCE):
        run = first + own if first + AT_ONCE <= RUNS else tl.minimum(first + own, RUNS - 1)
        weights = READ(matrix.to(tl.pointer_type(tl.uint8)), row, run, WALK, DTYPE)
        held += (tl.reshape(weights, (HOLD.rows, HOLD.runs * WALK.run)),)  # type: ignore[assignment]
    return held


@triton.jit
def _inputs(inputs: tl.tensor, HOLD: tl.constexpr, WALK: tl.constexpr, SHRINK: tl.constexpr) -> tl.tuple:
    WIDTH: tl.constexpr = HOLD.runs * WALK.run
    COLUMNS: tl.constexpr = WALK.padded_columns
    x = ()
    for first in tl.static_range(0, COLUMNS, WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        values = tl.load(inputs + column, mask=column < WALK.columns, other=0.0)
        if SHRINK:
            values = silu(values.to(tl.float32) / SHRINK).to(values.dtype)
        x += (values,)  # type: ignore[assignment]
    return x


@triton.jit
def _sums(weights: tl.tuple, x: tl.tuple) -> tl.tensor:
    products = weights[0].to(tl.float32) * x[0].to(tl.float32)
    for index in tl.static_range(1, len(x)):
        products += weights[index].to(tl.float32) * x[index].to(tl.float32)
    return tl.sum(products, 1)


@triton.jit
def held_product(
    inputs: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    WAITS: tl.constexpr,
    ADMITS: tl.constexpr,
    HOLD: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    DTYPE: tl.constexpr,
    SHRINK: tl.constexpr = 0,
) -> tl.tensor:
    """`inputs` points at the token, and `row` has each row `HOLD.runs` times over. Gives float32 [rows].

    If it WAITS for earlier kernels, it does so between loading the weights and the token. With
    SHRINK, it multiplies the SiLU of the inputs divided by that.
    """
    # Of two operands, Triton keeps in place the one whose load stands last, and moves the other through
    # shared memory. That must be the token, so a loop of two turns puts its load first in the text.
    if WAITS:
        ROWS: tl.constexpr = HOLD.rows
        WIDTH: tl.constexpr = HOLD.runs * WALK.run
        LOADS: tl.constexpr = HOLD.loads
        sums, weights = tl.zeros((ROWS,), tl.float32), ()
        for _ in tl.static_range(LOADS):
            weights += (tl.zeros((ROWS, WIDTH), DTYPE),)  # type: ignore[assignment]
        for turn in range(2):
            if turn == 1:
                await_earlier()
                if ADMITS:
                    admit_next()
                sums = _sums(weights, _inputs(inputs, HOLD, WALK, SHRINK))
            else:
                weights = _weights(matrix, row, HOLD, WALK, READ, DTYPE)
    else:
        x = _inputs(inputs, HOLD, WALK, SHRINK)
        sums = _sums(_weights(matrix, row, HOLD, WALK, READ, DTYPE), x)
    return sums * WALK.gain


@overlapped
@triton.jit(do_not_specialize_on_alignment=["bias", "out"])
def _held_linear(
    inputs: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    N: tl.constexpr,
    HOLD: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = (inputs if matrix.dtype.element_ty.is_int() else matrix).dtype.element_ty
    first, token = tl.program_id(0) * HOLD.rows, tl.program_id(1)
    rows = tl.minimum(first + tl.arange(0, HOLD.rows * HOLD.runs) // HOLD.runs, N - 1)
    row = first + tl.arange(0, HOLD.rows)
    offset = 0.0 if bias is None else tl.load(bias + row, mask=row < N).to(tl.float32)
    result = held_product(inputs + token * WALK.columns, matrix, rows, True, True, HOLD, WALK, READ, DTYPE)
    tl.store(out + token * OUT_STRIDE + row, result + offset, mask=row < N)


def held_linear(x: Tensor, matrix: Tensor, layout: MatrixLayout, bias: Tensor | None, out: Tensor) -> bool:
    """`x` is contiguous. Returns False, having done nothing, where another way is faster."""
    is_small = not layout.format.quantised and layout.rows * layout.columns <= _SMALL_WEIGHTS
    if not (len(x) == 1 or is_small) or not (how := holding(layout, 1 if len(x) <= 4 else 16)):
        return False
    _held_linear[(blocks(layout.rows, how[0].rows), len(x))](
        x, matrix, bias, out, out.stride(0), layout.rows, *how, num_warps=how[0].warps
    )
    return True
