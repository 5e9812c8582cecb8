"""The GPU's reads of `rimuru.quant.codecs.minifloat`."""

from functools import partial

import triton
import triton.language as tl

from rimuru.kernels.gpu.codecs.planes import (
    Half,
    Recipe,
    fewest_tokens,
    plane_walk,
    read_planes,
    shifted,
    twice,
)
from rimuru.kernels.gpu.codecs.read import GpuRead
from rimuru.kernels.gpu.common import widen_float


def _moved(bits: int, mantissa: int, bias: int, plane: int, half: Half) -> tuple[str, float]:
    """Moving the fields keeps subnormals right. Gives the PTX, and how many times too small it reads."""
    place = half.mantissa - mantissa
    ptx = (
        shifted("w", place - plane * bits)
        + shifted("u", 16 - (plane + 1) * bits)
        + f"and.b32 w, w, {twice(((1 << bits - 1) - 1) << place)};"
        + f"lop3.b32 w, u, {twice(0x8000)}, w, 0xea;"
    )
    return ptx, 2.0 ** (half.bias - bias)


def _fp8_recipe(plane: int, half: Half) -> Recipe:
    ptx, gap = _moved(8, 3, 7, plane, half)
    return Recipe(ptx, factor=gap)  # its scales are small enough to carry the gap


def _fp4_recipe(plane: int, half: Half) -> Recipe:
    ptx, gap = _moved(4, 1, 1, plane, half)
    return Recipe(ptx + half.multiply(half.constant(gap)))


@triton.jit
def _factors(base: tl.tensor, entry: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    if WALK.bits == 8:
        scale = tl.load((base + WALK.scales_at).to(tl.pointer_type(tl.float32)) + entry)
    else:
        scale = (tl.load(base + WALK.scales_at + entry).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale, tl.zeros(entry.shape, tl.float32)


@triton.jit
def _value(code: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return widen_float(code, BITS)


@triton.jit
def _weights(
    base: tl.tensor, row: tl.tensor, run: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return read_planes(base, row, run, WALK, DTYPE, _factors, _value)


FP8_READ = GpuRead(partial(plane_walk, recipe=_fp8_recipe), _weights, fewest_tokens)
FP4_READ = GpuRead(partial(plane_walk, recipe=_fp4_recipe), _weights, fewest_tokens)
