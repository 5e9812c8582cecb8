"""Lets a kernel start while those before it still run: CUDA's programmatic dependent launch.

A decode step is hundreds of short kernels. An `overlapped` one is placed on the card early, asks for its
weights, and then waits for the kernels before it. Until `await_earlier` it must write nothing, and read only
what no kernel of the pass writes. At least one of its programs must wait, whatever the inputs, since the next
kernel waits for this one alone. Cards before Hopper have none of this, and run kernels one after the other.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from rimuru.kernels.gpu.common import INTERPRETED

_BULK_UNIT = tl.constexpr(16)  # bytes


@cache
def is_hopper_or_later() -> bool:
    return not INTERPRETED.value and cuda_capability_geq(9)


overlapped = triton.heuristics({"launch_pdl": lambda _: is_hopper_or_later()})
# They mean nothing to the interpreter, whose every call of a Triton function takes milliseconds.
_device_function: Any = (lambda _: lambda *_: None) if INTERPRETED else triton.jit


@_device_function
def admit_next() -> None:
    """The next kernel may start once every program has come this far."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@_device_function
def await_earlier() -> None:
    if cuda_capability_geq(9):
        gdc_wait()


@_device_function
def take_turn() -> None:
    """The start of a short kernel."""
    admit_next()
    await_earlier()


@_device_function
def wait_then_admit() -> None:
    """The start of a longer one. Programs that are placed far ahead crowd into the few multiprocessors that
    have room just then, which slows a kernel of few, long programs by more than its early start gains."""
    await_earlier()
    admit_next()


@_device_function
def prefetch(first: tl.tensor, count: tl.tensor) -> None:
    """Has `count` values from one pointer on brought into the L2 cache, but for a few bytes at the end."""
    if cuda_capability_geq(9):
        size = tl.cast(count, tl.int32) * (first.dtype.element_ty.primitive_bitwidth // 8)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [first.to(tl.int64, bitcast=True) & -_BULK_UNIT, size & -_BULK_UNIT],
            tl.int32,
            False,
            1,
        )


@_device_function
def prefetch_each(pointers: tl.tensor) -> None:
    """The same for scattered lines of the cache."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1
        )
