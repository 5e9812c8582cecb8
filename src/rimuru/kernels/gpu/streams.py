"""A residual of several gated streams. The gates that a block reads under are never written to memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, silu
from rimuru.kernels.gpu.held import Hold, held_product, plain_walk, plain_weights
from rimuru.kernels.gpu.overlap import overlapped, prefetch, take_turn, wait_then_admit
from rimuru.kernels.gpu.residual import row_launch, store_residual
from rimuru.kernels.gpu.tiles import Tile
from rimuru.kernels.operands import Norm

# `n` counts the rows of `up` for all streams. A few tokens take few, so that the whole card reads them.
_FEW_TOKENS, _MANY_TOKENS = Tile(16, 64, 64, 4, 5), Tile(64, 128, 64, 8, 3)
# For one token a program holds its rows of `up`: those of so many columns, in so many loads at most.
_HELD_COLUMNS, _HELD_LOADS, _HELD_RUN = 8, 8, 64


@overlapped
@triton.jit
def _write_streams(
    output: tl.tensor,
    logits: tl.tensor,
    streams: tl.tensor,
    normed: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    LOGIT_STRIDE: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if gain is not None:
        prefetch(gain + tl.program_id(1) * HIDDEN, HIDDEN)
    take_turn()
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, column = (token * STREAMS + stream) * HIDDEN, tl.arange(0, BLOCK)
    inside = column < HIDDEN
    value = tl.load(streams + row + column, mask=inside, other=0.0).to(tl.float32)
    if output is not None:
        logit = tl.load(logits + token * LOGIT_STRIDE + stream).to(tl.float32)
        added = tl.load(output + token * HIDDEN + column, mask=inside, other=0.0).to(tl.float32)
        value += 2 * tl.sigmoid(logit / STREAMS) * added
    if gain is None:
        tl.store(streams + row + column, value, mask=inside)
    else:
        store_residual(value, streams + row, normed + row, gain + stream * HIDDEN, eps, HIDDEN, BLOCK)


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def _read_streams(
    normed: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    LOW_STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    first, entry = tl.program_id(0) * BLOCK_COLUMNS, tl.arange(0, BLOCK_STREAMS * BLOCK_COLUMNS)[None, :]
    stream, column = entry // BLOCK_COLUMNS, first + entry % BLOCK_COLUMNS
    place, inside, live = stream * HIDDEN + column, (stream < STREAMS) & (column < HIDDEN), token < tokens
    if tl.program_id(1) == 0:
        for each in tl.static_range(STREAMS):
            prefetch(up + (each * HIDDEN + first) * RANK, tl.minimum(BLOCK_COLUMNS, HIDDEN - first) * RANK)
    wait_then_admit()
    values = tl.load(normed + token * (STREAMS * HIDDEN) + place, mask=live & inside, other=0.0)
    logits = tl.zeros((BLOCK_M, BLOCK_STREAMS * BLOCK_COLUMNS), tl.float32)
    for start in range(0, RANK, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inner = tl.load(low + token * LOW_STRIDE + k[None, :], mask=live & (k < RANK)[None, :], other=0.0)
        weights = tl.load(up + place * RANK + k[:, None], mask=inside & (k < RANK)[:, None], other=0.0)
        inner = silu(inner.to(tl.float32) / STREAMS).to(weights.dtype)
        logits = tl.dot(inner, weights, logits, input_precision="ieee")
    gated = tl.reshape(tl.sigmoid(logits) * values.to(tl.float32), (BLOCK_M, BLOCK_STREAMS, BLOCK_COLUMNS))
    own = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
    tl.store(out + token * HIDDEN + own, tl.sum(gated, 1) / STREAMS, mask=live & (own < HIDDEN))


@overlapped
@triton.jit
def _read_for_one(
    normed: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    HOLD: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = HOLD.rows // BLOCK_STREAMS
    first, entry = tl.program_id(0) * COLUMNS, tl.arange(0, HOLD.rows)
    stream, column = entry // COLUMNS, first + entry % COLUMNS
    place, inside = stream * HIDDEN + column, (stream < STREAMS) & (column < HIDDEN)
    rows = tl.where(inside, place, 0)
    logits = held_product(low, up, rows, True, True, HOLD, WALK, READ, up.dtype.element_ty, STREAMS)
    gated = tl.sigmoid(logits) * tl.load(normed + place, mask=inside, other=0.0).to(tl.float32)
    own = first + tl.arange(0, COLUMNS)
    tl.store(out + own, tl.sum(tl.reshape(gated, (BLOCK_STREAMS, COLUMNS)), 0) / STREAMS, mask=own < HIDDEN)


def write_streams(
    output: Tensor | None, logits: Tensor, streams: Tensor, norm: Norm | None, normed: Tensor
) -> None:
    tokens, count, hidden = streams.shape
    _write_streams[(tokens, count)](
        output, logits, streams, normed, *(norm or (None, 0.0)), logits.stride(0), count, **row_launch(hidden)
    )


def read_streams(normed: Tensor, low: Tensor, up: Tensor, out: Tensor) -> None:
    tokens, count, hidden = normed.shape
    walk = plain_walk(low.shape[1], _HELD_RUN)
    if tokens == 1 and (loads := walk.columns // walk.run) <= _HELD_LOADS:
        hold = Hold(block_size(count) * _HELD_COLUMNS, 1, loads, 4)
        _read_for_one[(blocks(hidden, _HELD_COLUMNS),)](
            normed,
            low,
            up,
            out,
            count,
            hidden,
            block_size(count),
            hold,
            walk,
            plain_weights,
            num_warps=hold.warps,
        )
        return
    tile = _FEW_TOKENS if tokens <= 64 or out.dtype == torch.float32 else _MANY_TOKENS
    columns = tile.n // block_size(count)
    _read_streams[(blocks(hidden, columns), blocks(tokens, tile.m))](
        normed, low, up, out, tokens, low.stride(0), low.shape[1], count, hidden, block_size(count), columns,
        tile.m, tile.k * 2 // out.itemsize, **tile.options,
    )  # fmt: skip
