"""The GPU's read of `rimuru.quant.codecs.grids`.

Tensors are [rows, spans]. A thread decodes a whole span, so that each look-up gives four or eight
weights. They reach the tensor cores through shared memory.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from rimuru.kernels.gpu.codecs.blocks import SuperblockWalk, half_of, join_four, superblock_walk, widen_half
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
    recipe: str


def _recipe(half: Half) -> str:
    """From four magnitudes, their signs and their scale, to four weights."""
    base = 1 << half.mantissa  # a byte in its mantissa reads as that plus the byte
    ptx = "mov.b32 s, {$6, $6}; and.b32 u, $5, 15;"
    for pair in (0, 2):
        ptx += f"prmt.b32 w, $4, {half.constant(base)}, {0x5150 + 0x101 * pair:#x};"
        ptx += half.multiply(half.constant(1), half.constant(-base)) + half.multiply("s")
        ptx += f"mul.lo.u32 t, u, {0x40008000 >> pair:#x}; lop3.b32 w, w, t, 0x80008000, 0x78;"
        ptx += f"mov.b32 {{${pair}, ${pair + 1}}}, w;"
    return f"{{ .reg .b32 w, u, s, f, t; {ptx} }}"


def _walk(layout: MatrixLayout, most_columns: int) -> GridWalk:
    format = layout.format
    assert isinstance(format, Grid)
    return GridWalk(
        **vars(superblock_walk(layout, most_columns, "extras" if format.extra_bytes else "supers")),
        entry=format.entry,
        high_bits=format.high_bits,
        parity=format.parity,
        unit=format.unit,
        grid_at=layout.offsets["grid"],
        extras_at=layout.offsets.get("extras", 0),
        recipe=_recipe(half_of(layout)),
    )


@triton.jit
def _look_up(pointers: tl.tensor) -> tl.tensor:
    """Triton would copy its own load through shared memory, and lay all the weights out to suit it."""
    if INTERPRETED:
        values = tl.load(pointers)
    else:
        BITS: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
        PTX: tl.constexpr = f"ld.global.b{BITS} $0, [$1];"
        KINDS: tl.constexpr = "=l,l" if BITS == 64 else "=r,l" if BITS == 32 else "=h,l"
        values = tl.inline_asm_elementwise(
            PTX, KINDS, [pointers.to(tl.int64)], pointers.dtype.element_ty, True, 1
        )
    return values


@triton.jit
def _point(
    grid: tl.tensor, indices: tl.tensor, extras: tl.tensor, N: tl.constexpr, WALK: tl.constexpr
) -> tl.tensor:
    index = (indices >> 8 * N).to(tl.int32) & 0xFF
    if WALK.high_bits:
        index |= (extras >> 8 + N * WALK.high_bits & (1 << WALK.high_bits) - 1) << 8
    return _look_up(grid.to(tl.pointer_type(tl.int64 if WALK.entry == 8 else tl.int32)) + index)


@triton.jit
def _magnitudes(
    grid: tl.tensor, indices: tl.tensor, extras: tl.tensor, N: tl.constexpr, WALK: tl.constexpr
) -> tl.tensor:
    """Of a span's `N`-th eight weights, as two words."""
    if WALK.entry == 8:
        point = _point(grid, indices, extras, N, WALK)
        words = tl.join(point.to(tl.int32), (point >> 32).to(tl.int32))
    else:
        words = tl.join(
            _point(grid, indices, extras, 2 * N, WALK), _point(grid, indices, extras, 2 * N + 1, WALK)
        )
    return words


@triton.jit
def _signs(words: tl.tensor, N: tl.constexpr, WALK: tl.constexpr) -> tl.tensor:
    if WALK.parity:
        signs = words >> 7 * N & 0x7F
        signs |= 0x34CB00 >> ((signs ^ signs >> 4) & 15) & 0x80  # from bit 7 on: the parities of 0 to 15
    else:
        signs = words >> 8 * N
    return signs


@triton.jit
def _decode(
    magnitudes: tl.tensor, signs: tl.tensor, scale: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Four weights for each word of magnitudes."""
    if INTERPRETED or DTYPE.is_fp32():
        place = tl.arange(0, 4)[None, None, :]
        sizes = (magnitudes[:, :, None] >> 8 * place & 0xFF).to(tl.float32) * scale[:, :, None]
        weights = tl.where(signs[:, :, None] >> place & 1 != 0, -sizes, sizes).to(DTYPE)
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
    place = tl.arange(0, WALK.run // _SPAN)[None, :] + run * (WALK.run // _SPAN)
    codes = base + row[:, None] * WALK.row_bytes
    indices = tl.load(codes.to(tl.pointer_type(tl.int32 if WALK.entry == 8 else tl.int64)) + place)
    words = tl.load((codes + WALK.padded_columns // WALK.entry).to(tl.pointer_type(tl.int32)) + place)
    extras = words >> 28 & 15
    if not WALK.parity:
        extras = tl.load((base + WALK.extras_at).to(tl.pointer_type(tl.int16)) + row[:, None] * SPANS + place)
    elif WALK.extras_at:
        extras = extras << 8 | tl.load(base + WALK.extras_at + row[:, None] * SPANS + place).to(tl.int32)
    supers = (base + WALK.supers_at).to(tl.pointer_type(tl.int16)) + row[:, None] * WALK.supers
    factor = widen_half(_look_up(supers + place // (WALK.superblock // _SPAN))) * WALK.unit
    extras, grid = extras.to(tl.int32), base + WALK.grid_at
    magnitudes = tl.permute(
        join_four(
            _magnitudes(grid, indices, extras, 0, WALK),
            _magnitudes(grid, indices, extras, 1, WALK),
            _magnitudes(grid, indices, extras, 2, WALK),
            _magnitudes(grid, indices, extras, 3, WALK),
        ),
        (0, 1, 3, 4, 2),
    )
    signs = join_four(
        _signs(words, 0, WALK), _signs(words, 1, WALK), _signs(words, 2, WALK), _signs(words, 3, WALK)
    )
    early = (2 * (extras & 15) + 1).to(tl.float32) * factor
    late = (2 * (extras >> 4 & 15) + 1).to(tl.float32) * factor if WALK.group < _SPAN else early
    scale = join_four(early, early, late, late)
    FOURS: tl.constexpr = (row.shape[0], WALK.run // 4)
    signs, scale = tl.reshape(tl.join(signs, signs >> 4), FOURS), tl.reshape(tl.join(scale, scale), FOURS)
    weights = _decode(tl.reshape(magnitudes, FOURS), signs, scale, WALK, DTYPE)
    return tl.reshape(weights, (row.shape[0], WALK.run))


READ = GpuRead(_walk, _weights, lambda format: 16)
