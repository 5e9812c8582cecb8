"""The residual's operations where a norm also follows each block. One program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.overlap import overlapped, prefetch, take_turn
from rimuru.kernels.gpu.residual import row_launch, store_residual
from rimuru.kernels.operands import Norm, Residual, Sandwich


@triton.jit
def _load(row: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(row + column, mask=column < HIDDEN, other=0.0).to(tl.float32)


@triton.jit
def _unit(value: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    return value * tl.rsqrt(tl.sum(value * value) / HIDDEN + eps)


@overlapped
@triton.jit
def _branch_norms(
    hidden: tl.tensor,
    experts_gain: tl.tensor,
    eps: tl.tensor,
    router_gain: tl.tensor,
    router_scale: tl.tensor,
    for_experts: tl.tensor,
    for_router: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    prefetch(experts_gain, HIDDEN)
    prefetch(router_gain, HIDDEN)
    take_turn()
    row, column = tl.program_id(0).to(tl.int64) * HIDDEN, tl.arange(0, BLOCK)
    first, second = _load(experts_gain, HIDDEN, BLOCK), _load(router_gain, HIDDEN, BLOCK) * router_scale
    unit = _unit(_load(hidden + row, HIDDEN, BLOCK), eps, HIDDEN)
    tl.store(for_experts + row + column, unit * first, mask=column < HIDDEN)
    tl.store(for_router + row + column, unit * second, mask=column < HIDDEN)


@overlapped
@triton.jit
def _add_normed(
    delta: tl.tensor,
    other_delta: tl.tensor,
    branch_gain: tl.tensor,
    other_gain: tl.tensor,
    output_gain: tl.tensor,
    output_eps: tl.tensor,
    scale: tl.tensor,
    hidden: tl.tensor,
    normed: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    prefetch(output_gain, HIDDEN)
    prefetch(gain, HIDDEN)
    take_turn()
    row = tl.program_id(0).to(tl.int64) * HIDDEN
    before, value = _load(hidden + row, HIDDEN, BLOCK), _load(delta + row, HIDDEN, BLOCK)
    weight = _load(output_gain, HIDDEN, BLOCK)
    if other_delta is not None:
        other = _load(other_delta + row, HIDDEN, BLOCK)
        first, second = _load(branch_gain, HIDDEN, BLOCK), _load(other_gain, HIDDEN, BLOCK)
        value = _unit(value, output_eps, HIDDEN) * first + _unit(other, output_eps, HIDDEN) * second
    value = before + _unit(value, output_eps, HIDDEN) * weight
    if scale is not None:
        value *= tl.load(scale)
    store_residual(value, hidden + row, normed + row, gain, eps, HIDDEN, BLOCK)


def branch_norms(hidden: Tensor, experts: Norm, router_gain: Tensor, out: Tensor) -> None:
    count, width = hidden.shape
    _branch_norms[(count,)](hidden, *experts, router_gain, width**-0.5, out[0], out[1], **row_launch(width))


def add_normed(delta: Tensor, sandwich: Sandwich, residual: Residual, norm: Norm) -> None:
    count, width = residual.hidden.shape
    gains = sandwich.branch_gains
    parts = (delta, None, None, None) if gains is None else (delta[0], delta[1], *gains)
    _add_normed[(count,)](
        *parts, *sandwich.norm, sandwich.scale, residual.hidden, residual.normed, *norm, **row_launch(width)
    )
