"""Constants and small device functions that the Triton kernels share.

Token counts and layer numbers are never specialised on, so nothing is compiled once the engine is ready.
"""

import triton
import triton.language as tl

from rimuru.kernels.operands import FIXED_ONE, Counters, Lane
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.formats import GELU_CUBIC, GELU_SLOPE

RESIDENT_LANE = tl.constexpr(Lane.RESIDENT.value)
FETCH_LANE = tl.constexpr(Lane.FETCH.value)
CPU_LANE = tl.constexpr(Lane.CPU.value)

EXPERT_NS = tl.constexpr(Counters.EXPERT_NS.value)
BUS_NS = tl.constexpr(Counters.BUS_NS.value)
COPIES_PENDING = tl.constexpr(Counters.COPIES_PENDING.value)
CPU_SENT = tl.constexpr(Counters.CPU_SENT.value)
CPU_ANSWERED = tl.constexpr(Counters.CPU_ANSWERED.value)
CPU_WRITERS = tl.constexpr(Counters.CPU_WRITERS.value)
CPU_STALLED = tl.constexpr(Counters.CPU_STALLED.value)
COPIES_DONE = tl.constexpr(Counters.COPIES_DONE.value)
CPU_PLANNED = tl.constexpr(Counters.CPU_PLANNED.value)
CPU_SLOWDOWN = tl.constexpr(Counters.CPU_SLOWDOWN.value)
ONE = tl.constexpr(FIXED_ONE)

_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(GELU_SLOPE), tl.constexpr(GELU_CUBIC)
_UNIT_BITS = tl.constexpr(PAGE_UNIT * 8)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# The kernels' speed and rounding count on fused multiply-adds, which Triton 3.10 makes only when asked.
triton.knobs.language.default_fp_fusion = True


def block_size(size: int) -> int:
    """The power of two that covers `size`. Triton's own helper is slow enough to show in eager passes."""
    return 1 << (size - 1).bit_length()


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def page_pointer(base: tl.tensor, address: tl.tensor) -> tl.tensor:
    """Widens before it multiplies: a pool of a few GiB overflows 32 bits."""
    return base + address.to(tl.int64) * (_UNIT_BITS // base.dtype.element_ty.primitive_bitwidth)


@triton.jit
def finished(product: tl.tensor) -> tl.tensor:
    """On Hopper, Triton leaves products running from one step of a loop into the next, which then decodes
    over the registers that they still read. Any other use of the result makes it wait for them."""
    if not INTERPRETED:
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], product.dtype, True, 1)
    return product


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x * _GELU_SLOPE * (1 + x * _GELU_CUBIC * x))


@triton.jit
def clock_ns() -> tl.tensor:
    if INTERPRETED:
        now = tl.full((), 0, tl.int64)
    else:
        now = tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)
    return now


@triton.jit
def widen_float(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E4M3 or E2M1 to float32, by way of float16's bits. Needs no FP8 hardware."""
    PLACE: tl.constexpr = 7 if BITS == 8 else 9
    code = code.to(tl.int32)
    half = (code & (1 << BITS - 1) - 1) << PLACE | code >> BITS - 1 << 15
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (256.0 if BITS == 8 else 16384.0)
