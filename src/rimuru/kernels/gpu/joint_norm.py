"""An RMS norm across all query heads and another across all key heads."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import blocks
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.operands import Norm

_BLOCK = 2048


@overlapped
@triton.jit
def _mean_squares(
    qk: tl.tensor,
    means: tl.tensor,
    RANKS: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    of_queries, of_keys = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value = tl.load(qk + token * STRIDE + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        of_queries += tl.where(column < QUERIES, value * value, 0.0)
        of_keys += tl.where(column < QUERIES, 0.0, value * value)
    tl.store(means + 2 * token, tl.sum(of_queries) / (QUERIES * RANKS))
    tl.store(means + 2 * token + 1, tl.sum(of_keys) / ((WIDTH - QUERIES) * RANKS))


@overlapped
@triton.jit
def _norm_by_means(
    qk: tl.tensor,
    means: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target, inside = qk + token * STRIDE + column, column < WIDTH
    mean = tl.where(column < QUERIES, tl.load(means + 2 * token), tl.load(means + 2 * token + 1))
    value = tl.load(target, mask=inside, other=0.0).to(tl.float32) * tl.rsqrt(mean + eps)
    tl.store(target, value * tl.load(gain + column, mask=inside, other=0.0), mask=inside)


def mean_squares(qk: Tensor, queries: int, ranks: int, means: Tensor) -> None:
    _mean_squares[(len(qk),)](qk, means, ranks, qk.stride(0), queries, qk.shape[1], _BLOCK, num_warps=8)


def norm_by_means(qk: Tensor, queries: int, means: Tensor, norm: Norm) -> None:
    tokens, width = qk.shape
    _norm_by_means[(tokens, blocks(width, _BLOCK))](qk, means, *norm, qk.stride(0), queries, width, _BLOCK)
