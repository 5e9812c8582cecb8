"""Keys and values to and from their pages' type. Pages of bytes hold E4M3, which saturates."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from rimuru.kernels.gpu.common import INTERPRETED, widen_float


@triton.jit
def from_stored(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if not stored.dtype.is_uint8():
        values = stored
    elif not INTERPRETED and cuda_capability_geq(8, 9):
        values = stored.to(tl.float8e4nv, bitcast=True).to(DTYPE)
    else:
        values = widen_float(stored, 8).to(DTYPE)
    return values


@triton.jit
def to_stored(values: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest and on a tie to the even."""
    if not STORED.is_uint8():
        stored = values.to(STORED)
    else:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (127 - 7 << 3)
        # Floats next to 2 ** 14 are as far apart as E4M3's subnormals, so the addition does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        stored = (tl.where(size < 1 / 64, subnormal, normal) | tl.where(values < 0, 0x80, 0)).to(tl.uint8)
    return stored
