"""The GPU's read of `rimuru.quant.codecs.integer`."""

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
from rimuru.kernels.gpu.codecs.read import GpuRead, Walk
from rimuru.quant.codecs.integer import Integer
from rimuru.quant.formats import MatrixLayout


def _recipe(format: Integer, plane: int, half: Half) -> Recipe:
    """A code in the mantissa of 2 ** m reads as 2 ** m plus the code. `$3` takes that and the zero off."""
    mask, base, one = twice((1 << min(format.bits, half.mantissa)) - 1), 1 << half.mantissa, half.constant(1)
    ptx = shifted("u", -plane * format.bits) + f"lop3.b32 w, u, {mask}, {half.constant(base)}, 0xea;"
    if format.bits <= half.mantissa:
        return Recipe(ptx + half.multiply(one, "$3"), float(base))
    # The code's top bit falls on the exponent's last, and makes -256 into -128.
    ptx += f"lop3.b32 u, u, {twice(base)}, {half.constant(-2 * base)}, 0x6a;" + half.multiply(one, "u")
    return Recipe(ptx + (half.multiply(one, "$3") if format.zeros else ""), float(-base))


def _walk(layout: MatrixLayout, most_columns: int) -> Walk:
    assert isinstance(layout.format, Integer)
    return plane_walk(layout, most_columns, partial(_recipe, layout.format))


@triton.jit
def _factors(base: tl.tensor, entry: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    scale = tl.load((base + WALK.scales_at).to(tl.pointer_type(DTYPE)) + entry).to(tl.float32)
    if WALK.zeros_at:
        zero = tl.load(base + WALK.zeros_at + entry).to(tl.float32)
    else:
        zero = tl.full(entry.shape, 1 << WALK.bits - 1, tl.float32)
    return scale, zero


@triton.jit
def _value(code: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return code.to(tl.float32) - zero


@triton.jit
def _weights(
    base: tl.tensor, row: tl.tensor, run: tl.tensor, WALK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return read_planes(base, row, run, WALK, DTYPE, _factors, _value)


READ = GpuRead(_walk, _weights, fewest_tokens)
