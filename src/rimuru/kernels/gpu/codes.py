"""Turns quantised codes into weights, in registers.

With 16-bit activations this is PTX on two words at a time, since converting an integer to a float is too slow
to keep up with memory. A code's bits are placed inside a float's instead, and fused multiply-adds, which any
supported card has for both types, take out what that leaves over.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from rimuru.kernels.gpu.common import INTERPRETED


class _Float(NamedTuple):
    bits: int
    mantissa: int
    bias: int


_FLOATS = {
    "fp4": _Float(4, 1, 1),
    "fp8": _Float(8, 3, 7),
    "f16": _Float(16, 10, 15),
    "bf16": _Float(16, 7, 127),
}


def _twice(bits: int) -> str:
    return f"0x{bits:04x}{bits:04x}"


def _constant(value: float, kind: str) -> str:
    return _twice(int.from_bytes(struct.pack(">e" if kind == "f16" else ">f", value)[:2]))


def _shifted(target: str, left: int) -> str:
    return f"{'shl' if left >= 0 else 'shr'}.b32 {target}, $1, {abs(left)};"


def _multiply_add(kind: str, factor: str, term: str) -> str:
    return f"mov.b32 f, {factor}; mov.b32 t, {term}; fma.rn.{kind}x2 w, w, f, t;"


def _integer_ptx(bits: int, plane: int, kind: str, zeros: bool) -> str:
    """A code in the mantissa of 2 ** m reads as 2 ** m plus the code. `$3` is minus the zero."""
    mantissa, one = _FLOATS[kind].mantissa, _constant(1, kind)
    mask, base = _twice((1 << min(bits, mantissa)) - 1), 1 << mantissa
    ptx = _shifted("u", -plane * bits) + f"lop3.b32 w, u, {mask}, {_constant(base, kind)}, 0xea;"
    if bits > mantissa:  # the code's top bit falls on the exponent's last, and makes -256 into -128
        ptx += f"lop3.b32 u, u, {_twice(base)}, {_constant(-2 * base, kind)}, 0x6a;"
        return ptx + _multiply_add(kind, one, "u") + (_multiply_add(kind, one, "$3") if zeros else "")
    return ptx + _multiply_add(kind, one, "$3")


def _float_ptx(code: str, plane: int, kind: str) -> str:
    """Moving the fields keeps subnormals right, and leaves the value too small by `_gap`."""
    narrow, wide = _FLOATS[code], _FLOATS[kind]
    place = wide.mantissa - narrow.mantissa
    ptx = (
        _shifted("w", place - plane * narrow.bits)
        + _shifted("u", 16 - (plane + 1) * narrow.bits)
        + f"and.b32 w, w, {_twice(((1 << narrow.bits - 1) - 1) << place)};"
        + f"lop3.b32 w, u, {_twice(0x8000)}, w, 0xea;"
    )
    # fp8's scales are small enough to carry the gap themselves.
    return (
        ptx if code == "fp8" else ptx + _multiply_add(kind, _constant(_gap(code, kind), kind), _twice(0x8000))
    )


def _gap(code: str, kind: str) -> float:
    return 2.0 ** (_FLOATS[kind].bias - _FLOATS[code].bias)


@dataclass(frozen=True)
class Recipe:
    """For one plane of one format, in one type. A source change elsewhere cannot alter a cached kernel."""

    ptx: str
    offset: float  # the PTX gives the code plus this, and then adds its third operand
    factor: float  # of the scale


def recipe(code: str, bits: int, zeros: bool, plane: int, dtype: str) -> Recipe:
    kind = "bf16" if dtype == "bfloat16" else "f16"
    if code.startswith("int"):
        base = 1 << _FLOATS[kind].mantissa
        body, offset = _integer_ptx(bits, plane, kind, zeros), -base if 1 << bits > base else base
    else:
        body, offset = _float_ptx(code, plane, kind), 0
    ptx = f"{{ .reg .b32 w, u, f, t; {body} {_multiply_add(kind, '$2', _twice(0x8000))} mov.b32 $0, w; }}"
    return Recipe(ptx, float(offset), _gap(code, kind) if code == "fp8" else 1.0)


@triton.jit
def widen_float(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E4M3 or E2M1 to float32, by way of float16's bits. Needs no FP8 hardware."""
    PLACE: tl.constexpr = 7 if BITS == 8 else 9
    code = code.to(tl.int32)
    half = (code & (1 << BITS - 1) - 1) << PLACE | code >> BITS - 1 << 15
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (256.0 if BITS == 8 else 16384.0)


@triton.jit
def decode(
    words: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    PLANE: tl.constexpr,
    READING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One plane of `words` [rows, n]. `scale` and `zero` are float32 [rows, 1]."""
    BITS: tl.constexpr = READING.bits
    RECIPE: tl.constexpr = READING.recipes[PLANE]
    if INTERPRETED or DTYPE.is_fp32():
        code = words.to(tl.int32) >> PLANE * BITS & (1 << BITS) - 1
        value = code.to(tl.float32) - zero if READING.integer else widen_float(code, BITS)
        weights = (value * scale).to(DTYPE)
    else:
        operands = [words, (scale * RECIPE.factor).to(DTYPE), (-RECIPE.offset - zero).to(DTYPE)]
        weights = tl.inline_asm_elementwise(RECIPE.ptx, "=r,r,r,r", operands, operands[1].dtype, True, 2)
    return weights
