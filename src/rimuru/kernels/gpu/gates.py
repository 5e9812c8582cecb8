"""Element-wise gates. One program takes a block of one token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, gelu, silu

_BLOCK = 1024


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    x: tl.tensor,
    scale_row: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = gate_up + token * (2 * WIDTH) + column
    gate = tl.load(source, mask=column < WIDTH).to(tl.float32)
    up = tl.load(source + WIDTH, mask=column < WIDTH).to(tl.float32)
    if scale_row is not None:
        entry = tl.arange(0, BLOCK_HIDDEN)
        inputs = tl.load(x + token * HIDDEN + entry, mask=entry < HIDDEN, other=0.0).to(tl.float32)
        weights = tl.load(scale_row + entry, mask=entry < HIDDEN, other=0.0).to(tl.float32)
        up *= tl.sigmoid(tl.sum(inputs * weights))
    tl.store(out + token * WIDTH + column, silu(gate) * up, mask=column < WIDTH)


@triton.jit
def _geglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = gate_up + token * (2 * WIDTH) + column
    gate = tl.load(source, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, gelu(gate) * up, mask=column < WIDTH)


@triton.jit
def _soft_cap(
    values: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = values + tl.program_id(0).to(tl.int64) * STRIDE + column
    value = tl.load(target, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(target, cap * (2 * tl.sigmoid(2 / cap * value) - 1), mask=column < WIDTH)


@triton.jit
def _sigmoid_gate(
    values: tl.tensor, gates: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = values + token * WIDTH + column
    gate = tl.load(gates + token * STRIDE + column, mask=column < WIDTH).to(tl.float32)
    value = tl.load(target, mask=column < WIDTH).to(tl.float32)
    tl.store(target, value * tl.sigmoid(gate), mask=column < WIDTH)


def swiglu(gate_up: Tensor, x: Tensor, scale_row: Tensor | None, out: Tensor) -> None:
    (tokens, width), hidden = out.shape, x.shape[1]
    block = min(block_size(width), _BLOCK)
    _swiglu[(tokens, blocks(width, block))](
        gate_up, x, scale_row, out, width, hidden, block, block_size(hidden)
    )


def geglu(gate_up: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    _geglu[(tokens, blocks(width, _BLOCK))](gate_up, out, width, _BLOCK)


def soft_cap(values: Tensor, cap: float) -> None:
    tokens, width = values.shape
    _soft_cap[(tokens, blocks(width, _BLOCK))](values, cap, values.stride(0), width, _BLOCK)


def sigmoid_gate(values: Tensor, gate: Tensor) -> None:
    tokens, width = values.shape
    _sigmoid_gate[(tokens, blocks(width, _BLOCK))](values, gate, gate.stride(0), width, _BLOCK)
