"""Turns the planes of `rimuru.quant.codecs.planes` into weights, in registers.

With 16-bit activations this is PTX on two words at a time, since converting an integer to a float is too slow
to keep up with memory. A code's bits are placed inside a float's instead, and fused multiply-adds, which any
supported card has for both types, take out what that leaves over.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from rimuru.kernels.gpu.codecs.read import Walk
from rimuru.kernels.gpu.common import INTERPRETED
from rimuru.quant.codecs.planes import BLOCK_WORDS, GROUP_MULTIPLE, Planes
from rimuru.quant.formats import Format, MatrixLayout

_BLOCK_WORDS = tl.constexpr(BLOCK_WORDS)


class Half(NamedTuple):
    """A 16-bit float type, and PTX on pairs of it. `$1` holds two words, and `w` the two weights."""

    name: str
    mantissa: int
    bias: int

    def constant(self, value: float) -> str:
        return twice(int.from_bytes(struct.pack(">e" if self.name == "f16" else ">f", value)[:2]))

    def multiply(self, factor: str, plus: str = "0x80008000") -> str:
        """By default it adds minus zero, which changes nothing."""
        return f"mov.b32 f, {factor}; mov.b32 t, {plus}; fma.rn.{self.name}x2 w, w, f, t;"


def twice(bits: int) -> str:
    return f"0x{bits:04x}{bits:04x}"


def shifted(target: str, left: int) -> str:
    return f"{'shl' if left >= 0 else 'shr'}.b32 {target}, $1, {abs(left)};"


@dataclass(frozen=True)
class Recipe:
    """For one plane of one format, in one type. A source change elsewhere cannot alter a cached kernel."""

    ptx: str
    offset: float = 0.0  # the PTX gives the code plus this, and then adds `$3`
    factor: float = 1.0  # of the scale


@dataclass(frozen=True)
class PlaneWalk(Walk):
    """A run is one block, or several that share a scale. Offsets are in bytes from the matrix's start."""

    bits: int
    group: int
    groups: int
    scales_at: int
    zeros_at: int  # 0 where there are none
    recipes: tuple[Recipe, ...]  # by plane


def plane_walk(layout: MatrixLayout, most_columns: int, recipe: Callable[[int, Half], Recipe]) -> PlaneWalk:
    """`recipe` gives a plane's, as far as the multiplication by the scale."""
    format = layout.format
    assert isinstance(format, Planes)
    half = Half("bf16", 7, 127) if layout.dtype == "bfloat16" else Half("f16", 10, 15)
    columns, (group, groups) = format.padded(layout.columns), format.settings(layout.columns)
    run = max(math.gcd(group, columns, most_columns), BLOCK_WORDS * 16 // format.bits)
    recipes = (recipe(plane, half) for plane in range(16 // format.bits))
    return PlaneWalk(
        columns=layout.columns,
        padded_columns=columns,
        run=run,
        runs=max(count for count in range(1, max(most_columns // run, 1) + 1) if columns // run % count == 0),
        narrow_at=layout.offsets["scales"],
        narrow_bytes=layout.parts["scales"].row_bytes,
        bits=format.bits,
        group=group,
        groups=groups,
        scales_at=layout.offsets["scales"],
        zeros_at=layout.offsets.get("zeros", 0),
        recipes=tuple(
            Recipe(
                f"{{ .reg .b32 w, u, f, t; {r.ptx} {half.multiply('$2')} mov.b32 $0, w; }}",
                r.offset,
                r.factor,
            )
            for r in recipes
        ),
    )


def fewest_tokens(format: Format) -> int:
    return 16 if format.column_unit == GROUP_MULTIPLE else 8


@triton.jit
def _decode(
    words: tl.tensor,
    factors: tl.tuple,
    PLANE: tl.constexpr,
    WALK: tl.constexpr,
    DTYPE: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tensor:
    RECIPE: tl.constexpr = WALK.recipes[PLANE]
    scale, zero = factors[0][:, None], factors[1][:, None]
    if INTERPRETED or DTYPE.is_fp32():
        code = words.to(tl.int32) >> PLANE * WALK.bits & (1 << WALK.bits) - 1
        weights = (VALUE(code, zero, WALK.bits) * scale).to(DTYPE)
    else:
        operands = [words, (scale * RECIPE.factor).to(DTYPE), (-RECIPE.offset - zero).to(DTYPE)]
        weights = tl.inline_asm_elementwise(RECIPE.ptx, "=r,r,r,r", operands, operands[1].dtype, True, 2)
    return weights


@triton.jit
def read_planes(
    base: tl.tensor,
    row: tl.tensor,
    run: tl.tensor,
    WALK: tl.constexpr,
    DTYPE: tl.constexpr,
    FACTORS: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tensor:
    """Every code stays in the thread that holds its word.

    FACTORS loads the float32 scale and zero of some groups. VALUE does in float32 what a recipe does in PTX.
    """
    PLANES: tl.constexpr = 16 // WALK.bits
    RUN: tl.constexpr = WALK.run
    codes = base.to(tl.pointer_type(tl.int16))
    codes += row[:, None] * (WALK.padded_columns // PLANES) + tl.arange(0, RUN // PLANES)[None, :]
    first, words = run * RUN, tl.load(codes + run[:, None] * (RUN // PLANES))
    factors = FACTORS(base, row * WALK.groups + (first // WALK.group if WALK.groups > 1 else 0), WALK, DTYPE)
    even, odd = _decode(words, factors, 0, WALK, DTYPE, VALUE), _decode(words, factors, 1, WALK, DTYPE, VALUE)
    if WALK.bits == 4:
        if WALK.group % RUN:  # the block's second half has its own scale
            factors = FACTORS(base, row * WALK.groups + (first + RUN // 2) // WALK.group, WALK, DTYPE)
        even = tl.join(even, _decode(words, factors, 2, WALK, DTYPE, VALUE))
        odd = tl.join(odd, _decode(words, factors, 3, WALK, DTYPE, VALUE))
    planes = tl.reshape(
        tl.join(even, odd), (row.shape[0], RUN // PLANES // _BLOCK_WORDS, _BLOCK_WORDS, PLANES)
    )
    return tl.reshape(tl.permute(planes, (0, 1, 3, 2)), (row.shape[0], RUN))
