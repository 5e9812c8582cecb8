"""Element-wise gates. One program takes a block of one token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import blocks
from rimuru.kernels.gpu.overlap import overlapped, take_turn

_BLOCK = 1024


@triton.jit
def _soft_cap(
    values: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = values + tl.program_id(0).to(tl.int64) * STRIDE + column
    value = tl.load(target, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(target, cap * (2 * tl.sigmoid(2 / cap * value) - 1), mask=column < WIDTH)


@overlapped
@triton.jit
def _sigmoid_gate(
    values: tl.tensor, gates: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = values + token * WIDTH + column
    gate = tl.load(gates + token * STRIDE + column, mask=column < WIDTH).to(tl.float32)
    value = tl.load(target, mask=column < WIDTH).to(tl.float32)
    tl.store(target, value * tl.sigmoid(gate), mask=column < WIDTH)


def soft_cap(values: Tensor, cap: float) -> None:
    tokens, width = values.shape
    _soft_cap[(tokens, blocks(width, _BLOCK))](values, cap, values.stride(0), width, _BLOCK)


def sigmoid_gate(values: Tensor, gate: Tensor) -> None:
    tokens, width = values.shape
    _sigmoid_gate[(tokens, blocks(width, _BLOCK))](values, gate, gate.stride(0), width, _BLOCK)
