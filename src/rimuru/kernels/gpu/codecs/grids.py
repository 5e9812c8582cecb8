"""The GPU's read of `rimuru.quant.codecs.grids`.

Tensors are [rows, spans]. A thread decodes a whole span, so that each look-up gives four or eight
weights. With many tokens they reach the tensor cores through shared memory.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl

from rimuru.kernels.gpu.codecs.blocks import (
    SUBNORMAL_GAP,
    SuperblockWalk,
    as_loaded,
    half_of,
    join_four,
    superblock_walk,
    widen_half,
)
from rimuru.kernels.gpu.codecs.planes import Half
from rimuru.kernels.gpu.codecs.read import GpuRead
from rimuru.kernels.gpu.common import INTERPRETED
from rimuru.quant.codecs.blocks import SPAN
from rimuru.quant.codecs.grids import Grid
from rimuru.quant.formats import MatrixLayout

_SPAN = tl.constexpr(SPAN)


@dataclass(frozen=True)
class GridWalk(SuperblockWalk):
    entry: int
    high_bits: int
    parity: bool
    unit: float
    grid_at: int
    extras_at: int  # 0 where there are none
    look_ups: tuple[str, ...]  # by the index's place in its word
    recipe: str


def _look_up(place: int, size: int) -> str:
    """From the grid's address, and words of the indices' low and high bytes. The selector C gives a zero."""
    ptx = f"prmt.b32 i, $2, $3, {0xCC40 + 0x11 * place:#x}; mad.wide.u32 a, i, {size}, $1;"
    return f"{{ .reg .b32 i; .reg .b64 a; {ptx} ld.global.b{8 * size} $0, [a]; }}"


def _recipe(half: Half) -> str:
    """From four magnitudes, their signs and their scale, to four weights. A magnitude below its sign reads as
    so many of the least float. float16 has no room in its scales to make up for that."""
    ptx = "mov.b32 s, {$6, $6}; and.b32 u, $5, 0x80808080;"
    for pair in (0, 2):
        ptx += f"prmt.b32 w, $4, u, {0x5140 + 0x1111 * pair:#x};"
        ptx += 2 * half.multiply(half.constant(2.0**12)) if half.name == "f16" else ""
        ptx += half.multiply("s") + f"mov.b32 {{${pair}, ${pair + 1}}}, w;"
    return f"{{ .reg .b32 w, u, s, f, t; {ptx} }}"


def _walk(layout: MatrixLayout, most_columns: int) -> GridWalk:
    format = layout.format
    assert isinstance(format, Grid)
    narrow, gap = (
        "extras" if format.extra_bytes else "supers",
        SUBNORMAL_GAP if layout.dtype == "bfloat16" else 1.0,
    )
    walk = superblock_walk(layout, most_columns, narrow, SPAN, gap)
    return GridWalk(
        **vars(replace(walk, neighbours=8) if format.extra_bytes == 1 else walk),
        entry=format.entry,
        high_bits=format.high_bits,
        parity=format.parity,
        unit=format.unit,
        grid_at=layout.offsets["grid"],
        extras_at=layout.offsets.get("extras", 0),
        look_ups=tuple(_look_up(place, format.entry) for place in range(4)),
        recipe=_recipe(half_of(layout)),
    )


@triton.jit
def _load_in_place(pointers: tl.tensor) -> tl.tensor:
    """Triton would copy its own load through shared memory, and lay all the weights out to suit it."""
    if INTERPRETED:
        halves = tl.load(pointers)
    else:
        halves = tl.inline_asm_elementwise(
            "ld.global.b16 $0, [$1];", "=h,l", [pointers.to(tl.int64)], tl.int16, True, 1
        )
    return halves


@triton.jit
def _point(
    grid: tl.tensor, low: tl.tensor, high: tl.tensor, N: tl.constexpr, WALK: tl.constexpr
) -> tl.tensor:
    """The entry whose index has the `N`-th bytes of `low` and `high`, loaded in place too."""
    pointer = grid.to(tl.pointer_type(tl.int64 if WALK.entry == 8 else tl.int32))
    if INTERPRETED:
        point = tl.load(pointer + (low >> 8 * N & 0xFF | (high >> 8 * N & 0xFF) << 8))
    else:
        PTX: tl.constexpr = WALK.look_ups[N]
        KINDS: tl.constexpr = "=l,l,r,r" if WALK.entry == 8 else "=r,l,r,r"
        point = tl.inline_asm_elementwise(PTX, KINDS, [grid, low, high], pointer.dtype.element_ty, True, 1)
    return point


@triton.jit
def _high_bytes(bits: tl.tensor, WALK: tl.constexpr) -> tl.tensor:
    """The high bits of four indices, each in its own byte."""
    if WALK.high_bits == 2:
        bits = (bits & 0xFF) * 0x1001 & 0x000F000F
        bits = bits * 0x41 & 0x03030303
    else:
        bits = (bits & 15 * WALK.high_bits) * 0x204081 & 0x01010101
    return bits


@triton.jit
def _magnitudes(
    grid: tl.tensor, indices: tl.tensor, extras: tl.tensor, N: tl.constexpr, WALK: tl.constexpr
) -> tl.tensor:
    """Of a span's `N`-th eight weights, as two words."""
    if WALK.entry == 8:
        point = _point(grid, indices, _high_bytes(extras >> 8, WALK), N, WALK)
        words = tl.join(point.to(tl.int32), (point >> 32).to(tl.int32))
    else:
        low, high = (indices >> N // 2 * 32).to(tl.int32), _high_bytes(extras >> 8 + N // 2 * 4, WALK)
        words = tl.join(
            _point(grid, low, high, N % 2 * 2, WALK), _point(grid, low, high, N % 2 * 2 + 1, WALK)
        )
    return words


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    """Of the lowest seven."""
    if INTERPRETED:
        count = tl.sum(bits[:, :, None] >> tl.arange(0, 8)[None, None, :] & 1, 2)
    else:
        count = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [bits], tl.int32, True, 1)
    return count


@triton.jit
def _signs(words: tl.tensor, N: tl.constexpr, WALK: tl.constexpr) -> tl.tensor:
    """Likewise, each in the top bit of a byte. A product makes four copies of up to seven bits."""
    if WALK.parity:
        seven = words >> 7 * N & 0x7F
        signs = tl.join(seven * 0x10204080, seven * 0x01020408 + (_count_bits(seven) << 31))
    else:
        signs = tl.join((words >> 8 * N & 0x0F) * 0x10204080, (words >> 8 * N & 0xF0) * 0x01020408)
    return signs


@triton.jit
def _in_order(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """From [rows, spans, 2] for each eight weights of a span, to [rows, fours]."""
    return tl.reshape(tl.permute(join_four(a, b, c, d), (0, 1, 3, 4, 2)), (a.shape[0], 8 * a.shape[1]))


@triton.jit
def _decode(
    magnitudes: tl.tensor, signs: tl.tensor, scale: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Four weights for each word of magnitudes."""
    if INTERPRETED or DTYPE.is_fp32():
        at, scale = 8 * tl.arange(0, 4)[None, None, :], scale / WALK.lift / WALK.gain
        sizes = (magnitudes[:, :, None] >> at & 0xFF).to(tl.float32) * scale[:, :, None]
        weights = tl.where(signs[:, :, None] >> at & 0x80 != 0, -sizes, sizes).to(DTYPE)
    else:
        operands = [magnitudes, signs, scale.to(DTYPE)]
        a, b, c, d = tl.inline_asm_elementwise(
            WALK.recipe, "=h,=h,=h,=h,r,r,h", operands, (tl.int16, tl.int16, tl.int16, tl.int16), True, 1
        )
        weights = join_four(a, b, c, d).to(DTYPE, bitcast=True)
    return weights


@triton.jit
def _weights(
    base: tl.tensor, row: tl.tensor, run: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    SPANS: tl.constexpr = WALK.padded_columns // _SPAN
    IN_RUN: tl.constexpr = WALK.run // _SPAN
    # If one thread loaded a row's whole run, Triton would store the weights in shared memory one by one.
    place = tl.max_contiguous(tl.arange(0, IN_RUN), IN_RUN // 2)[None, :] + run[:, None] * IN_RUN
    codes = base + row[:, None] * WALK.row_bytes
    indices = tl.load(codes.to(tl.pointer_type(tl.int32 if WALK.entry == 8 else tl.int64)) + place)
    words = tl.load((codes + WALK.padded_columns // WALK.entry).to(tl.pointer_type(tl.int32)) + place)
    extras = words >> 28 & 15
    if not WALK.parity:
        extras = tl.load((base + WALK.extras_at).to(tl.pointer_type(tl.int16)) + row[:, None] * SPANS + place)
    elif WALK.extras_at:
        extras = extras << 8 | tl.load(base + WALK.extras_at + row[:, None] * SPANS + place).to(tl.int32)
    supers = (base + WALK.supers_at).to(tl.pointer_type(tl.int16)) + row * WALK.supers
    grid = (base + WALK.grid_at).to(tl.int64)
    if WALK.stretches > 1 and WALK.superblock >= WALK.run:
        factor = tl.load(supers + run // (WALK.superblock // WALK.run))[:, None]
        grid = as_loaded(tl.full(row.shape, grid, tl.int64), base, row)[:, None]
    else:
        factor = _load_in_place(supers[:, None] + place // (WALK.superblock // _SPAN))
    extras, factor = extras.to(tl.int32), widen_half(factor) * (WALK.unit * WALK.lift)
    magnitudes = _in_order(
        _magnitudes(grid, indices, extras, 0, WALK),
        _magnitudes(grid, indices, extras, 1, WALK),
        _magnitudes(grid, indices, extras, 2, WALK),
        _magnitudes(grid, indices, extras, 3, WALK),
    )
    signs = _in_order(
        _signs(words, 0, WALK), _signs(words, 1, WALK), _signs(words, 2, WALK), _signs(words, 3, WALK)
    )
    early = (2 * (extras & 15) + 1).to(tl.float32) * factor
    late = (2 * (extras >> 4 & 15) + 1).to(tl.float32) * factor if WALK.group < _SPAN else early
    early, late = tl.join(early, early), tl.join(late, late)
    weights = _decode(magnitudes, signs, _in_order(early, early, late, late), WALK, DTYPE)
    return tl.reshape(weights, (row.shape[0], WALK.run))


READ = GpuRead(_walk, _weights, lambda format: 8, decodes_cheaply=False)
