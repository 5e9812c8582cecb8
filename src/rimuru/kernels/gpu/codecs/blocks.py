"""The GPU's read of `rimuru.quant.codecs.blocks`, in the manner of `planes`.

Tensors are [rows, quads, words]. A quad is four planes, whose scales are loaded as one integer.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from rimuru.kernels.gpu.codecs.planes import Half, twice
from rimuru.kernels.gpu.codecs.read import GpuRead, Walk
from rimuru.kernels.gpu.common import INTERPRETED
from rimuru.quant.codecs.blocks import QUAD, Blocks, Nvfp4, Superblocks
from rimuru.quant.codecs.planes import BLOCK_WORDS
from rimuru.quant.formats import MatrixLayout

_QUAD, _WORDS = tl.constexpr(QUAD), tl.constexpr(BLOCK_WORDS)
SUBNORMAL_GAP = 2.0**133  # over the least bfloat16
_GAIN = 2.0**32  # what is left of a gap, so that no scale overflows


@dataclass(frozen=True)
class SuperblockWalk(Walk):
    """Offsets are in bytes from the matrix's start."""

    lift: float  # of the scales that recipes are given
    row_bytes: int  # of codes
    group: int
    superblock: int
    supers: int  # in a row
    supers_at: int


@dataclass(frozen=True)
class BlockWalk(SuperblockWalk):
    low_bits: int
    high_bits: int
    high_at: int  # words from a row's start
    centre: int  # the code that recipes take off
    table: tuple[float, ...]
    scale_type: str
    minimum_at: int
    entry_bits: int
    scales_at: int
    recipes: tuple[str, ...]  # by plane


def superblock_walk(
    layout: MatrixLayout, most_columns: int, narrow: str, piece: int, gap: float
) -> SuperblockWalk:
    """Codes that read `gap` times too small get most of that back with their scale."""
    format, gain = layout.format, min(gap, _GAIN)
    assert isinstance(format, Superblocks)
    columns = format.padded(layout.columns)
    run = math.gcd(columns, most_columns)
    return SuperblockWalk(
        columns=layout.columns,
        padded_columns=columns,
        run=run,
        runs=max(count for count in range(1, most_columns // run + 1) if columns // run % count == 0),
        narrow_at=layout.offsets[narrow],
        narrow_bytes=layout.parts[narrow].row_bytes,
        gain=gain,
        piece=piece,
        lift=gap / gain,
        row_bytes=layout.row_bytes,
        group=format.group,
        superblock=format.superblock,
        supers=format.supers(layout.columns),
        supers_at=layout.offsets.get("supers", 0),
    )


def half_of(layout: MatrixLayout) -> Half:
    return Half("bf16", 7, 127) if layout.dtype == "bfloat16" else Half("f16", 10, 15)


def _centre(format: Blocks) -> int:
    """A minimum is moved to the middle code. There it is small, so that rounding it harms little."""
    return 1 << format.bits - 1 if format.minimum_at else format.zero


def _placed(target: str, words: str, at: int, bits: int, to: int, rest: str) -> str:
    """`bits` bits of each word, moved from bit `at` to bit `to`, with `rest` around them."""
    shift = f"{'shl' if to >= at else 'shr'}.b32 v, {words}, {abs(to - at)};"
    return shift + f"lop3.b32 {target}, v, {twice((1 << bits) - 1 << to)}, {rest}, 0xea;"


def _code(format: Blocks, plane: int, rest: str) -> str:
    low, high = format.low_bits, format.high_bits
    ptx = _placed("w", "$1", plane * low, low, 0, rest)
    return ptx + (_placed("w", "$2", plane * high, high, low, "w") if high else "")


def _even_steps(format: Blocks, plane: int, half: Half) -> str:
    """A code in the mantissa of 2 ** m reads as 2 ** m plus the code."""
    base = 1 << half.mantissa
    taken = half.multiply(half.constant(1), half.constant(-base - _centre(format)))
    return _code(format, plane, half.constant(base)) + taken


def _subnormal_steps(format: Blocks, plane: int, half: Half) -> str:
    """The code alone reads as so many of the least float. Its zero is a power of two, so the zero's product
    with the scale is exact, and one instruction takes that off and scales the rest."""
    zero = f"mov.b32 w, {twice(0x8000 | format.zero)};" + half.multiply("$3") + "mov.b32 u, w;"
    return zero + _code(format, plane, "0") + half.multiply("$3", "u")


def _e2m1(plane: int, half: Half) -> str:
    """The code's fields are moved into the float's, which then reads too small by a power of two."""
    place = half.mantissa - 1
    if place + 4 > 12:
        ptx = _placed("w", "$1", plane * 4, 3, place, "0") + _placed("w", "$1", plane * 4 + 3, 1, 15, "w")
        return ptx + half.multiply(half.constant(2.0 ** (half.bias - 1)))
    at = plane % 2 * 4  # one product makes both copies of the code, since they do not overlap
    ptx = f"shr.b32 v, $1, {plane // 2 * 8}; and.b32 v, v, {twice(15 << at)};"
    return (
        ptx + f"mul.lo.u32 v, v, {(1 << place | 1 << 12) >> at}; and.b32 w, v, {twice(0x8000 | 7 << place)};"
    )


def _looked_up(table: tuple[float, ...], plane: int, half: Half) -> str:
    """`prmt` picks four bytes out of eight. That serves two planes, so the assembler does it once."""
    values = [(int(half.constant(value), 16) & 0xFFFF).to_bytes(2, "little") for value in table]
    ptx = f"prmt.b32 v, $1, 0, {0x31 if plane // 2 else 0x20}; and.b32 u, v, 0x7777;"
    ptx += "shr.b32 v, v, 1; lop3.b32 v, v, 0x4444, 0x3210, 0xea;"
    for byte, target in enumerate("wu"):
        column = bytes(value[byte] for value in values)
        a, b, c, d = (int.from_bytes(column[at : at + 4], "little") for at in range(0, 16, 4))
        ptx += f"prmt.b32 f, {a:#x}, {b:#x}, u; prmt.b32 t, {c:#x}, {d:#x}, u; prmt.b32 {target}, f, t, v;"
    return ptx + f"prmt.b32 w, w, u, {0x7351 if plane % 2 else 0x6240};"


def _recipe(format: Blocks, plane: int, half: Half) -> str:
    """From two words of low bits, two of high bits, their scales and their offsets, to two weights."""
    if isinstance(format, Nvfp4):
        ptx = _e2m1(plane, half) + half.multiply("$3")
    elif format.table:
        ptx = _looked_up(format.table, plane, half) + half.multiply("$3")
    elif format.minimum_at:
        ptx = _even_steps(format, plane, half) + half.multiply("$3", "$4")
    elif half.name == "bf16":
        ptx = _subnormal_steps(format, plane, half)
    else:
        ptx = _even_steps(format, plane, half) + half.multiply("$3")
    return f"{{ .reg .b32 w, u, v, f, t; {ptx} mov.b32 $0, w; }}"


def _gap(format: Blocks, half: Half) -> float:
    """How many times too small the recipe's codes read."""
    if half.name != "bf16":
        return 1.0
    if isinstance(format, Nvfp4):
        return 2.0 ** (half.bias - 1)
    return 1.0 if format.table or format.minimum_at else SUBNORMAL_GAP


def _walk(layout: MatrixLayout, most_columns: int) -> BlockWalk:
    format = layout.format
    assert isinstance(format, Blocks)
    return BlockWalk(
        **vars(superblock_walk(layout, most_columns, "scales", QUAD, _gap(format, half_of(layout)))),
        low_bits=format.low_bits,
        high_bits=format.high_bits,
        high_at=format.field_words(format.low_bits, layout.columns),
        centre=_centre(format),
        table=format.table,
        scale_type=format.scale_type,
        minimum_at=format.minimum_at,
        entry_bits=8 * format.entry_bytes,
        scales_at=layout.offsets["scales"],
        recipes=tuple(_recipe(format, plane, half_of(layout)) for plane in range(4)),
    )


@triton.jit
def join_four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """In two new dimensions, whose values stay in one thread."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def widen_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def as_loaded(values: tl.tensor, anywhere: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Triton decodes weights in the threads that will multiply them only if they come from nothing but loads
    and constants. Otherwise they pass through shared memory. No row is negative, so nothing is read."""
    if not INTERPRETED:
        pointers = anywhere.to(tl.pointer_type(values.dtype)) + tl.zeros(values.shape, tl.int32)
        values = tl.load(pointers, mask=row < 0, other=values)
    return values


@triton.jit
def _shifted(words: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Two words at a time, so the bits that come in mean nothing."""
    if INTERPRETED:
        words = (words >> counts).to(tl.int16)
    else:
        words = tl.inline_asm_elementwise(
            "shr.b32 $0, $1, $2;", "=r,r,r,r", [words, counts], tl.int16, True, 2
        )
    return words


@triton.jit
def _field(
    first: tl.tensor, row: tl.tensor, run: tl.tensor, BITS: tl.constexpr, QUADS: tl.constexpr
) -> tl.tensor:
    """`first` points at each row's field. Gives words whose lowest bits are their quad's four planes."""
    ROWS: tl.constexpr = first.shape[0]
    SHARING: tl.constexpr = 4 // BITS  # quads in a block of words
    BLOCKS: tl.constexpr = (QUADS + SHARING - 1) // SHARING
    start = run * BLOCKS if QUADS >= SHARING else run // (SHARING // QUADS)
    words = tl.load((first + start * _WORDS)[:, None] + tl.arange(0, BLOCKS * _WORDS)[None, :])
    if SHARING > 1:
        OWN: tl.constexpr = QUADS // BLOCKS
        quad = tl.broadcast_to(tl.arange(0, OWN)[None, :], (ROWS, OWN))
        if OWN < SHARING:
            quad += (run * QUADS - start * SHARING)[:, None]
        counts = as_loaded(quad * (4 * BITS), first[:, None], row[:, None])[:, None, :, None]
        words = _shifted(tl.reshape(words, (ROWS, BLOCKS, 1, _WORDS)), counts)
    return tl.reshape(words, (ROWS, QUADS, _WORDS))


@triton.jit
def _entries(base: tl.tensor, row: tl.tensor, run: tl.tensor, WALK: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = _QUAD // WALK.group * WALK.entry_bits
    TYPE: tl.constexpr = tl.int16 if BITS == 16 else tl.int32 if BITS == 32 else tl.int64
    QUADS: tl.constexpr = WALK.run // _QUAD
    first = (base + WALK.scales_at).to(tl.pointer_type(TYPE)) + row * (WALK.padded_columns // _QUAD)
    return tl.load((first + run * QUADS)[:, None] + tl.arange(0, QUADS)[None, :])[:, :, None]


@triton.jit
def _supers(
    base: tl.tensor, row: tl.tensor, run: tl.tensor, SPAN: tl.constexpr, WALK: tl.constexpr
) -> tl.tensor:
    """Those of each quad's first span, or its second."""
    first = base + WALK.supers_at
    if WALK.scale_type == "e4m3":
        supers = tl.load(first.to(tl.pointer_type(tl.float32)) + row)[:, None, None]
    else:
        first = first.to(tl.pointer_type(tl.int32 if WALK.minimum_at else tl.int16)) + row * WALK.supers
        if WALK.superblock >= WALK.run:
            supers = tl.load(first + run // (WALK.superblock // WALK.run))[:, None, None]
        else:
            within = tl.arange(0, WALK.run // _QUAD)[None, :] * _QUAD + SPAN * (_QUAD // 2)
            supers = tl.load(first[:, None] + (run[:, None] * WALK.run + within) // WALK.superblock)[
                :, :, None
            ]
    return supers


@triton.jit
def _factors(entries: tl.tensor, supers: tl.tensor, PLANE: tl.constexpr, WALK: tl.constexpr) -> tl.tuple:
    """The plane's lifted scale, and its weight at the centre code."""
    entry = entries >> PLANE * _WORDS // WALK.group * WALK.entry_bits
    if WALK.scale_type == "e4m3":
        scale = widen_half((entry & 0x7F) << 7) * (supers * (256.0 * WALK.lift))
    elif WALK.scale_type == "float16":
        scale = widen_half(entry) * WALK.lift
    elif WALK.minimum_at:
        MASK: tl.constexpr = (1 << WALK.minimum_at) - 1
        scale = (entry & MASK).to(tl.float32) * widen_half(supers)
        offset = (entry >> WALK.minimum_at & MASK).to(tl.float32) * -widen_half(supers >> 16)
    else:
        scale = entry.to(tl.int8).to(tl.float32) * (widen_half(supers) * WALK.lift)
    if WALK.minimum_at == 16:
        offset = widen_half(entry >> 16)
    return scale, offset + WALK.centre * scale if WALK.minimum_at else scale


@triton.jit
def _decode(
    fields: tl.tuple, factors: tl.tuple, PLANE: tl.constexpr, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    low, high = fields
    scale, offset = factors
    if INTERPRETED or DTYPE.is_fp32():
        code = low.to(tl.int32) >> PLANE * WALK.low_bits & (1 << WALK.low_bits) - 1
        code |= (high.to(tl.int32) >> PLANE * WALK.high_bits & (1 << WALK.high_bits) - 1) << WALK.low_bits
        value = (code - WALK.centre).to(tl.float32)
        for index in tl.static_range(len(WALK.table)):
            value = tl.where(code == index, 1.0 * WALK.table[index], value)
        weights = (value * scale + offset if WALK.minimum_at else value * (scale / WALK.lift / WALK.gain)).to(
            DTYPE
        )
    else:
        operands = [low, high, scale.to(DTYPE), offset.to(DTYPE)]
        RECIPE: tl.constexpr = WALK.recipes[PLANE]
        weights = tl.inline_asm_elementwise(RECIPE, "=r,r,r,r,r", operands, operands[2].dtype, True, 2)
    return weights


@triton.jit
def _weights(
    base: tl.tensor, row: tl.tensor, run: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    QUADS: tl.constexpr = WALK.run // _QUAD
    first = base.to(tl.pointer_type(tl.int16)) + row * (WALK.row_bytes // 2)
    low = _field(first, row, run, WALK.low_bits, QUADS)
    fields = low, _field(first + WALK.high_at, row, run, WALK.high_bits, QUADS) if WALK.high_bits else low
    entries = _entries(base, row, run, WALK)
    early = _supers(base, row, run, 0, WALK) if WALK.supers_at else entries
    late = _supers(base, row, run, 1, WALK) if WALK.superblock < _QUAD else early
    planes = join_four(
        _decode(fields, _factors(entries, early, 0, WALK), 0, WALK, DTYPE),
        _decode(fields, _factors(entries, early, 1, WALK), 1, WALK, DTYPE),
        _decode(fields, _factors(entries, late, 2, WALK), 2, WALK, DTYPE),
        _decode(fields, _factors(entries, late, 3, WALK), 3, WALK, DTYPE),
    )
    planes = tl.permute(tl.reshape(planes, (row.shape[0], QUADS, _WORDS, 4)), (0, 1, 3, 2))
    return tl.reshape(planes, (row.shape[0], WALK.run))


READ = GpuRead(_walk, _weights, lambda format: 8)
