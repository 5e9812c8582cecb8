"""What lies between an MLP's two products. One program takes a block of one token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, gelu, silu
from rimuru.kernels.gpu.overlap import overlapped, prefetch, take_turn
from rimuru.quant.formats import GATE_SLOPE, Activation

_BLOCK = 1024
_GATE_SLOPE = tl.constexpr(GATE_SLOPE)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """In float32. A kind without a gate reads only `up`. These comparisons let NaN through."""
    if KIND == "gpt_oss" or KIND == "clamped_silu":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if KIND == "relu2":
        result = tl.where(up < 0, 0.0, up * up)
    elif KIND == "gpt_oss":
        result = gate * tl.sigmoid(gate * _GATE_SLOPE) * (up + 1)
    elif KIND == "gelu":
        result = gelu(gate) * up
    else:
        result = silu(gate) * up
    return result


@overlapped
@triton.jit
def _activate(
    projected: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    scale_row: tl.tensor,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_AT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    if scale_row is not None:
        prefetch(scale_row, HIDDEN)
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = projected + token * (UP_AT + WIDTH) + column
    gate = tl.load(source, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(source + UP_AT, mask=column < WIDTH, other=0.0).to(tl.float32)
    result = activated(gate, up, KIND, LIMIT)
    if scale_row is not None:
        entry = tl.arange(0, BLOCK_HIDDEN)
        inputs = tl.load(x + token * HIDDEN + entry, mask=entry < HIDDEN, other=0.0).to(tl.float32)
        weights = tl.load(scale_row + entry, mask=entry < HIDDEN, other=0.0).to(tl.float32)
        result *= tl.sigmoid(tl.sum(inputs * weights))
    tl.store(out + token * WIDTH + column, result, mask=column < WIDTH)


def activate(
    projected: Tensor, activation: Activation, out: Tensor, x: Tensor, scale_row: Tensor | None = None
) -> None:
    (tokens, width), hidden = out.shape, x.shape[1]
    block = min(block_size(width), _BLOCK)
    _activate[(tokens, blocks(width, block))](
        projected, out, x, scale_row, *activation, activation.gated * width, width, hidden, block,
        block_size(hidden),
    )  # fmt: skip
