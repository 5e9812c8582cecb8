"""Operations that end in the residual stream's RMS norm. One program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size
from rimuru.kernels.gpu.overlap import overlapped, prefetch, take_turn
from rimuru.kernels.operands import Norm, Residual


def row_launch(hidden: int) -> dict[str, int]:
    block = block_size(hidden)
    return {"HIDDEN": hidden, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


@triton.jit
def store_residual(
    value: tl.tensor,
    hidden: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`value` is float32 [BLOCK], zero beyond HIDDEN. `hidden` and `normed` point at the token's row."""
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN
    gain = tl.load(weight + column, mask=inside).to(tl.float32)
    rounded = value.to(hidden.dtype.element_ty)
    tl.store(hidden + column, rounded, mask=inside)
    value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / HIDDEN + eps)
    tl.store(normed + column, value * gain, mask=inside)


@triton.jit
def _embed(
    ids: tl.tensor,
    sampled: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    hidden: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    if ids is None:
        known = token.to(tl.int64)
    else:
        known = tl.load(ids + token).to(tl.int64)
        if known < 0:
            known = tl.load(sampled - known - 1)
    column = tl.arange(0, BLOCK)
    value = tl.load(table + known * HIDDEN + column, mask=column < HIDDEN, other=0.0).to(tl.float32)
    row = token.to(tl.int64) * HIDDEN
    store_residual(value * scale, hidden + row, normed + row, weight, eps, HIDDEN, BLOCK)


@overlapped
@triton.jit
def _add_norm(
    delta: tl.tensor,
    hidden: tl.tensor,
    normed: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    prefetch(weight, HIDDEN)
    take_turn()
    row = tl.program_id(0).to(tl.int64) * HIDDEN
    column = tl.arange(0, BLOCK)
    value = tl.load(hidden + row + column, mask=column < HIDDEN, other=0.0).to(tl.float32)
    value += scale * tl.load(delta + row + column, mask=column < HIDDEN, other=0.0).to(tl.float32)
    store_residual(value, hidden + row, normed + row, weight, eps, HIDDEN, BLOCK)


def embed(
    ids: Tensor | None, sampled: Tensor, table: Tensor, scale: float, residual: Residual, norm: Norm
) -> None:
    """`table` may be in pinned host memory."""
    count, hidden = residual.hidden.shape
    _embed[(count,)](
        ids, sampled, table, scale, residual.hidden, residual.normed, *norm, **row_launch(hidden)
    )


def add_norm(delta: Tensor, residual: Residual, norm: Norm) -> None:
    count, hidden = delta.shape
    _add_norm[(count,)](delta, *residual, *norm, **row_launch(hidden))
