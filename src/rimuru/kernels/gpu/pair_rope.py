"""A norm of each head, and RoPE on the neighbouring pairs at its end."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks
from rimuru.kernels.gpu.overlap import overlapped, take_turn

_TILE_VALUES = 4096


@triton.jit
def normed(values: tl.tensor, eps: tl.tensor, gain: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`values` is float32 [head, column], and zero beyond SIZE."""
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    if gain is not None:
        column = tl.arange(0, values.shape[1])[None, :]
        values *= tl.load(gain + column, mask=column < SIZE, other=0.0)
    return values


@triton.jit
def rotated(
    values: tl.tensor, position: tl.tensor, frequencies: tl.tensor, SIZE: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tensor:
    HALF: tl.constexpr = values.shape[1] // 2
    pair = tl.arange(0, HALF)[None, :] - (SIZE // 2 - PAIRS)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, (pair >= 0) & (pair < PAIRS), other=0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    even, odd = tl.split(tl.reshape(values, (values.shape[0], HALF, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), values.shape)


@overlapped
@triton.jit
def _norm_and_rotate(
    heads: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SIGN: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    take_turn()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    place, inside = head * HEAD_STRIDE + column, (head < HEADS) & (column < SIZE)
    values = tl.load(heads + token * STRIDE + place, mask=inside, other=0.0).to(tl.float32)
    if eps is not None:
        values = normed(values, eps, gain, SIZE)
    if frequencies is not None:
        values = rotated(values, SIGN * tl.load(positions + token), frequencies, SIZE, PAIRS)
    tl.store(out + token * OUT_STRIDE + place, values, mask=inside)


def norm_and_rotate(
    heads: Tensor,
    eps: float | None,
    gain: Tensor | None,
    frequencies: Tensor | None,
    positions: Tensor,
    out: Tensor,
    backwards: bool = False,
) -> None:
    tokens, count, size = heads.shape
    at_once = min(max(_TILE_VALUES // block_size(size), 1), block_size(count))
    _norm_and_rotate[(tokens, blocks(count, at_once))](
        heads, eps, gain, frequencies, positions, out, -1 if backwards else 1, heads.stride(0), out.stride(0),
        heads.stride(1) if count > 1 else 0, count, size, 0 if frequencies is None else len(frequencies),
        at_once, block_size(size),
    )  # fmt: skip
