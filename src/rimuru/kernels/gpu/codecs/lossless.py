"""The GPU's read of `rimuru.quant.codecs.lossless`.

It multiplies for itself: each plane goes to the tensor cores as it lies, beside its own columns of the
inputs, and the outliers are one more small product. For one token it does the same without tensor cores.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from rimuru.kernels.gpu.codecs.read import GpuRead, Walk
from rimuru.kernels.gpu.common import INTERPRETED, finished
from rimuru.kernels.gpu.overlap import await_earlier, prefetch_each
from rimuru.quant.codecs.lossless import BASE_BITS, PLANE_WORDS, Bf12
from rimuru.quant.formats import MatrixLayout

_PLANE, _BASE_BITS = tl.constexpr(PLANE_WORDS), tl.constexpr(BASE_BITS)
_BASE_MASK = tl.constexpr((1 << BASE_BITS) - 1)
_LISTED = tl.constexpr(16)  # outliers in one product
_MANY_TOKENS = tl.constexpr(64)  # in a tile
_HELD_OUTLIERS = tl.constexpr(8)  # of each row at a time, for one token
_LINE_BYTES = tl.constexpr(64)
_LIST_LINES, _ROW_LINES = tl.constexpr(64), tl.constexpr(8)  # that are prefetched

# On two weights at once. The last operand is their rows' bases, in the exponents' place.
OWN_PTX = tl.constexpr("{ .reg .b32 t; and.b32 t, $1, 0x87ff87ff; add.u32 $0, t, $2; }")
FOURTH_PTX = tl.constexpr(
    "{ .reg .b32 t, w; and.b32 t, $3, 0x40004000; mad.lo.u32 w, t, 2, $4;"
    " and.b32 t, $3, 0x38003800; shr.b32 t, t, 3; add.u32 w, w, t;"
    " and.b32 t, $2, 0x78007800; shr.b32 t, t, 7; add.u32 w, w, t;"
    " and.b32 t, $1, 0x78007800; shr.b32 t, t, 11; add.u32 $0, w, t; }"
)

# The most tokens for an expert, and the fields of a `Tile`. A step takes whole runs, since half a run lies in
# pieces of 32 bytes, which load slowly. With more tokens, such a step would not fit a consumer card.
TILES = (
    (2, (8, 32, 256, 2, 4)),
    (16, (32, 64, 128, 4, 4)),
    (math.inf, (64, 128, 128, 8, 3)),
)


@dataclass(frozen=True)
class PackedWalk(Walk):
    """A run is a step of the loop: the same stretch of all planes. Offsets are in bytes from the start."""

    multiplies = True

    rows: int
    bases_at: int
    outliers_at: int
    room: int  # for outliers


def _walk(layout: MatrixLayout, most_columns: int) -> PackedWalk:
    columns, offsets = Bf12().padded(layout.columns), layout.offsets
    return PackedWalk(
        columns=layout.columns,
        padded_columns=columns,
        run=math.gcd(columns, most_columns),
        runs=1,
        narrow_at=0,
        narrow_bytes=0,
        rows=layout.rows,
        bases_at=offsets["bases"],
        outliers_at=offsets["outliers"],
        room=layout.rows * layout.parts["outliers"].length,
    )


@triton.jit
def _as_weights(bits: tl.tensor) -> tl.tensor:
    """The interpreter cannot multiply bfloat16."""
    if INTERPRETED:
        weights = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        weights = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return weights


@triton.jit
def _own(words: tl.tensor, base: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        weights = _as_weights((words.to(tl.int32) & 0x87FF) + base)
    else:
        weights = tl.inline_asm_elementwise(OWN_PTX, "=r,r,r", [words, base], tl.bfloat16, True, 2)
    return weights


@triton.jit
def _fourth(a: tl.tensor, b: tl.tensor, c: tl.tensor, base: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        magnitude = a >> 11 & 0xF | b >> 7 & 0xF0 | c >> 3 & 0x700
        weights = _as_weights(((c.to(tl.int32) & 0x4000) << 1 | magnitude) + base)
    else:
        weights = tl.inline_asm_elementwise(FOURTH_PTX, "=r,r,r,r,r", [a, b, c, base], tl.bfloat16, True, 2)
    return weights


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A tensor core's left operand has both halves in the same threads, so this stays in registers."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _add_columns(
    result: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    WALK: tl.constexpr,
) -> tl.tensor:
    wanted = live[None, :]
    if WALK.columns < WALK.padded_columns:
        wanted &= column[:, None] < WALK.columns
    x = tl.load(inputs[None, :] + column[:, None], mask=wanted, other=0.0)
    return tl.dot(weights, x.to(weights.dtype), result, input_precision="ieee")


@triton.jit
def _row_entries(octets: tl.tensor, row: tl.tensor, WALK: tl.constexpr) -> tl.tuple:
    """Each row's base in the exponent's place, the place of its first outlier, and how many it has."""
    entries = (octets + WALK.bases_at).to(tl.pointer_type(tl.int32)) + row
    entry, start = tl.load(entries), tl.load(entries - 1, mask=row > 0, other=0) >> _BASE_BITS
    return ((entry & _BASE_MASK) << 7).to(tl.int16), start, (entry >> _BASE_BITS) - start


@triton.jit
def _outliers(octets: tl.tensor, place: tl.tensor, wanted: tl.tensor, WALK: tl.constexpr) -> tl.tuple:
    """Their columns and their bits. Both stay in bounds on a page of garbage, such as the warm-up's."""
    listed = (octets + WALK.outliers_at).to(tl.pointer_type(tl.int32))
    entry = tl.load(listed + place, mask=wanted & (place.to(tl.uint32) < WALK.room), other=0)
    return tl.minimum(entry >> 16 & 0xFFFF, WALK.columns - 1), entry


@triton.jit
def _add_outliers(
    result: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    octets: tl.tensor,
    base: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    WALK: tl.constexpr,
) -> tl.tensor:
    """The tile's outliers are numbered row by row.

    An outlier's code adds its row's least weight. That is taken out by a product of its own, since the
    difference of the two would not fit in bfloat16.
    """
    before = tl.cumsum(count, 0) - count
    MOST: tl.constexpr = (count.shape[0] // WALK.rows + 1) * WALK.room  # a tile repeats a short matrix's rows
    total, done = tl.minimum(tl.sum(count), MOST), 0
    while done < total:
        number = done + tl.arange(0, _LISTED)
        mine = (number[None, :] - before[:, None]).to(tl.uint32) < count[:, None].to(tl.uint32)
        place = number + tl.sum(tl.where(mine, (start - before)[:, None], 0), 0)
        column, bits = _outliers(octets, place, number < total, WALK)
        weights = _as_weights(tl.where(mine, bits[None, :], 0))
        least = _as_weights(tl.where(mine, base.to(tl.int32) | 0x8000, 0))
        wanted = live[None, :] & (number < total)[:, None]
        x = tl.load(inputs[None, :] + column[:, None], mask=wanted, other=0.0).to(weights.dtype)
        result = tl.dot(least, x, result, input_precision="ieee")
        result = finished(tl.dot(weights, x, result, input_precision="ieee"))
        done += _LISTED
    return result


@triton.jit
def _product(
    inputs: tl.tensor, live: tl.tensor, matrix: tl.tensor, row: tl.tensor, WALK: tl.constexpr
) -> tl.tensor:
    """Hopper waits for each product of a step before it starts the next, so many tokens take a run's planes
    in one. Their outliers come last, which leaves the loop all the registers."""
    WORDS: tl.constexpr = WALK.run // 4  # of each plane, in a step
    JOINED: tl.constexpr = inputs.shape[0] >= _MANY_TOKENS and WORDS == _PLANE
    ROW_BYTES: tl.constexpr = WALK.padded_columns * 3 // 2
    octets = matrix.to(tl.pointer_type(tl.uint8))
    base, start, count = _row_entries(octets, row, WALK)
    prefetch_each(
        octets + WALK.outliers_at + tl.minimum(tl.arange(0, _LIST_LINES) * _LINE_BYTES, 4 * WALK.room - 1)
    )
    base, result = base[:, None], tl.zeros((row.shape[0], inputs.shape[0]), tl.float32)
    if not JOINED:
        # Each load for the outliers waits for the one before, so the first weights are asked for meanwhile.
        lines = tl.minimum(tl.arange(0, _ROW_LINES) * _LINE_BYTES, ROW_BYTES - 1)
        prefetch_each(octets + row[:, None] * ROW_BYTES + lines[None, :])
        result = _add_outliers(result, inputs, live, octets, base, start, count, WALK)

    lane = tl.arange(0, WORDS)
    words = octets.to(tl.pointer_type(tl.int16)) + row[:, None] * (ROW_BYTES // 2)
    words += (lane // _PLANE * (3 * _PLANE) + lane % _PLANE)[None, :]
    columns = tl.arange(0, WALK.run) if JOINED else lane // _PLANE * (4 * _PLANE) + lane % _PLANE
    for step in range(WALK.padded_columns // WALK.run):
        run = step * WORDS // _PLANE
        within = step * WORDS - run * _PLANE
        first, column = words + (run * (3 * _PLANE) + within), columns + (run * (4 * _PLANE) + within)
        a, b, c = tl.load(first), tl.load(first + _PLANE), tl.load(first + 2 * _PLANE)
        if JOINED:
            halves = _beside(_own(a, base), _own(b, base)), _beside(_own(c, base), _fourth(a, b, c, base))
            result = _add_columns(result, _beside(*halves), inputs, live, column, WALK)
        else:
            result = _add_columns(result, _own(a, base), inputs, live, column, WALK)
            result = _add_columns(result, _own(b, base), inputs, live, column + _PLANE, WALK)
            result = _add_columns(result, _own(c, base), inputs, live, column + 2 * _PLANE, WALK)
            result = _add_columns(result, _fourth(a, b, c, base), inputs, live, column + 3 * _PLANE, WALK)
        result = finished(result)
    if JOINED:
        result = _add_outliers(result, inputs, live, octets, base, start, count, WALK)
    return tl.trans(result)


@triton.jit
def _times_token(weights: tl.tensor, inputs: tl.tensor, column: tl.tensor, WALK: tl.constexpr) -> tl.tensor:
    """Every row loads the token for itself, or Triton would move the weights through shared memory."""
    x = tl.load(inputs + tl.broadcast_to(column, weights.shape), mask=column < WALK.columns, other=0.0)
    return weights.to(tl.float32) * x.to(tl.float32)


@triton.jit
def _held_outliers(
    inputs: tl.tensor, column: tl.tensor, bits: tl.tensor, base: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    x = tl.load(inputs + column, mask=wanted, other=0.0).to(tl.float32)
    return (_as_weights(bits).to(tl.float32) - _as_weights(base.to(tl.int32)).to(tl.float32)) * x


@triton.jit
def _held_product(
    inputs: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    WAITS: tl.constexpr,
    HOLD: tl.constexpr,
    WALK: tl.constexpr,
) -> tl.tensor:
    """A load that passes the end of a row repeats its last run, and meets zeros."""
    RUNS: tl.constexpr = WALK.padded_columns // (4 * _PLANE)
    LOADS: tl.constexpr = HOLD.loads
    ROWS: tl.constexpr = HOLD.rows
    octets = matrix.to(tl.pointer_type(tl.uint8))
    base, start, count = _row_entries(octets, row[:, None], WALK)
    lane = tl.arange(0, HOLD.runs * _PLANE)[None, :]
    words = octets.to(tl.pointer_type(tl.int16)) + row[:, None] * (RUNS * 3 * _PLANE) + lane % _PLANE
    held = ()
    for load in tl.static_range(LOADS):
        first = words + tl.minimum(load * HOLD.runs + lane // _PLANE, RUNS - 1) * (3 * _PLANE)
        held += (tl.load(first), tl.load(first + _PLANE), tl.load(first + 2 * _PLANE))  # type: ignore[assignment]
    own = tl.arange(0, _HELD_OUTLIERS)[None, :]
    column, bits = _outliers(octets, start + own, own < count, WALK)
    if WAITS:
        await_earlier()

    products = tl.zeros((ROWS, HOLD.runs * _PLANE), tl.float32)
    for load in tl.static_range(LOADS):
        a, b, c = held[3 * load], held[3 * load + 1], held[3 * load + 2]  # type: ignore[var-annotated]
        columns = (load * HOLD.runs + lane // _PLANE) * (4 * _PLANE) + lane % _PLANE
        products += _times_token(_own(a, base), inputs, columns, WALK)
        products += _times_token(_own(b, base), inputs, columns + _PLANE, WALK)
        products += _times_token(_own(c, base), inputs, columns + 2 * _PLANE, WALK)
        products += _times_token(_fourth(a, b, c, base), inputs, columns + 3 * _PLANE, WALK)
    rest = _held_outliers(inputs, column, bits, base, own < count)
    most, done = tl.minimum(tl.max(count), WALK.columns), _HELD_OUTLIERS
    while done < most:
        column, bits = _outliers(octets, start + done + own, done + own < count, WALK)
        rest += _held_outliers(inputs, column, bits, base, done + own < count)
        done += _HELD_OUTLIERS
    return tl.sum(products, 1) + tl.sum(rest, 1)


READ = GpuRead(_walk, _product, lambda format: 8, TILES, _held_product)
