"""Sinkhorn streams in two launches.

The first writes the streams by tiles, and multiplies each tile with the mixer's matrix while it holds it. The
second sums those products for one token, and gives the next block's input and weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks
from rimuru.kernels.gpu.overlap import overlapped, take_turn, wait_then_admit
from rimuru.kernels.gpu.residual import row_launch
from rimuru.kernels.operands import Norm
from rimuru.kernels.scratch import Scratch
from rimuru.kernels.stream_operands import Mixer

_TILE_COLUMNS = 32
# Tokens in a tile, the most programs that share out a token, and warps. A few tokens must fill the card.
_FEW_TOKENS, _MANY_TOKENS = (16, 128, 4), (64, 16, 8)


@triton.jit
def _load_streams(
    first: tl.tensor, wanted: tl.tensor, STREAMS: tl.constexpr, HIDDEN: tl.constexpr
) -> tl.tuple:
    tiles: tl.tuple = ()
    for stream in tl.static_range(STREAMS):
        tiles += (tl.load(first + stream * HIDDEN, mask=wanted, other=0.0),)
    return tiles


@triton.jit
def _mixed(
    added: tl.tensor, old: tl.tuple, weights: tl.tensor, live: tl.tensor, STREAMS: tl.constexpr
) -> tl.tuple:
    tiles: tl.tuple = ()
    for stream in tl.static_range(STREAMS):
        total = tl.load(weights + stream, mask=live, other=0.0) * added
        for source in tl.static_range(STREAMS):
            total += tl.load(weights + (1 + source) * STREAMS + stream, mask=live, other=0.0) * old[source]
        tiles += (total.to(added.dtype),)
    return tiles


@triton.jit
def _project(values: tl.tensor, factors: tl.tensor, products: tl.tensor) -> tl.tensor:
    """Rounding the matrix, even to TF32, changes the answers. Three bfloat16s hold a float32 exactly."""
    if values.dtype.is_bf16():
        for _ in tl.static_range(3):
            part = factors.to(tl.bfloat16)
            products = tl.dot(values, part, products)
            factors -= part.to(tl.float32)
    else:
        products = tl.dot(values.to(tl.float32), factors, products, input_precision="tf32x3")
    return products


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def _write_and_project(
    output: tl.tensor,
    weights: tl.tensor,
    streams: tl.tensor,
    matrix: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    LOGITS: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_LOGITS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """`partials` is [T, program, BLOCK_LOGITS]: the products, and then the sum of squares."""
    wait_then_admit()
    token = (tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    logit, live = tl.arange(0, BLOCK_LOGITS)[None, :], token < tokens
    streams += token * (STREAMS * HIDDEN)
    weights += token * ((1 + STREAMS) * STREAMS)
    products = tl.zeros((BLOCK_T, BLOCK_LOGITS), tl.float32)
    squares = tl.zeros((BLOCK_T, BLOCK_COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * BLOCK_COLUMNS, HIDDEN, tl.num_programs(0) * BLOCK_COLUMNS):
        column = first + tl.arange(0, BLOCK_COLUMNS)
        own, wanted = streams + column[None, :], live & (column < HIDDEN)[None, :]
        # Every load comes before any store, or each would wait for the one before it.
        values = _load_streams(own, wanted, STREAMS, HIDDEN)
        if matrix is not None:
            rows = matrix + logit * (STREAMS * HIDDEN) + column[:, None]
            factors = _load_streams(rows, (column < HIDDEN)[:, None] & (logit < LOGITS), STREAMS, HIDDEN)
        if output is not None:
            added = tl.load(output + token * HIDDEN + column[None, :], mask=wanted, other=0.0)
            values = _mixed(added, values, weights, live, STREAMS)
            tl.debug_barrier()  # several threads may read what one of them overwrites
            for stream in tl.static_range(STREAMS):
                tl.store(own + stream * HIDDEN, values[stream], mask=wanted)
        if matrix is not None:
            for stream in tl.static_range(STREAMS):
                products = _project(values[stream], factors[stream], products)
                squares += values[stream].to(tl.float32) * values[stream]
    if matrix is not None:
        target = partials + (token * tl.num_programs(0) + tl.program_id(0)) * BLOCK_LOGITS + logit
        tl.store(target, tl.where(logit == LOGITS, tl.sum(squares, 1)[:, None], products), mask=live)


@triton.jit
def _picked(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0])[None, :] == index[:, None], values[None, :], 0.0), 1)


@triton.jit
def _store_weights(
    logits: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    ITERATIONS: tl.constexpr,
    STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    stream, entry = tl.arange(0, BLOCK), tl.arange(0, BLOCK * BLOCK)
    tl.store(weights + stream, 2 * tl.sigmoid(_picked(logits, STREAMS + stream)), mask=stream < STREAMS)
    mix = tl.reshape(_picked(logits, (2 + entry // BLOCK) * STREAMS + entry % BLOCK), (BLOCK, BLOCK))
    mix = tl.where(stream[None, :] < STREAMS, mix, -float("inf"))
    mix = tl.exp(mix - tl.max(mix, 1)[:, None])
    inside = (stream[:, None] < STREAMS) & (stream[None, :] < STREAMS)
    mix = tl.where(inside, mix / tl.sum(mix, 1)[:, None] + eps, 0.0)
    mix /= tl.sum(mix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        mix /= tl.sum(mix, 1)[:, None] + eps
        mix /= tl.sum(mix, 0)[None, :] + eps
    tl.store(weights + (1 + stream[:, None]) * STREAMS + stream[None, :], mix, mask=inside)


@overlapped
@triton.jit
def _collapse(
    streams: tl.tensor,
    partials: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    norm_eps: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    ITERATIONS: tl.constexpr,
    eps: tl.tensor,
    LOGITS: tl.constexpr,
    STREAMS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_LOGITS: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's second program does Sinkhorn's iterations, which take as long as all that the first does."""
    take_turn()
    token, logit = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_LOGITS)
    reads = tl.full((BLOCK_LOGITS,), 1 / STREAMS, tl.float32)
    if bias is not None:
        part = tl.arange(0, BLOCK_PARTS)[:, None]
        own = partials + (token * PARTS + part) * BLOCK_LOGITS + logit[None, :]
        sums = tl.sum(tl.load(own, mask=part < PARTS, other=0.0), 0)
        factor = tl.rsqrt(tl.sum(tl.where(logit == LOGITS, sums, 0.0)) / (STREAMS * HIDDEN) + norm_eps)
        scale = tl.load(scales + tl.minimum(logit // STREAMS, 2), mask=logit < LOGITS, other=0.0)
        logits = sums * factor * scale + tl.load(bias + logit, mask=logit < LOGITS, other=0.0)
        if tl.program_id(1) == 1:
            weights += token * ((1 + STREAMS) * STREAMS)
            _store_weights(logits, weights, eps, ITERATIONS, STREAMS, BLOCK_STREAMS)
            return
        reads = tl.sigmoid(logits) + eps
    column, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(streams + (token * STREAMS + stream) * HIDDEN + column, column < HIDDEN, other=0.0)
        total += tl.sum(tl.where(logit == stream, reads, 0.0)) * values
    total *= tl.rsqrt(tl.sum(total * total) / HIDDEN + norm_eps)
    total *= tl.load(gain + column, mask=column < HIDDEN, other=0.0)
    tl.store(out + token * HIDDEN + column, total, mask=column < HIDDEN)


def mix_streams(
    output: Tensor | None,
    weights: Tensor,
    streams: Tensor,
    mixer: Mixer | None,
    norm: Norm,
    out: Tensor,
    scratch: Scratch,
) -> None:
    tokens, count, hidden = streams.shape
    matrix, *rule = mixer or (None, None, None, 0, 0.0)
    logits, padded_count = 0 if matrix is None else len(matrix), block_size(count)
    tile_tokens, most_parts, warps = _FEW_TOKENS if tokens <= 256 else _MANY_TOKENS
    columns, padded_logits = _TILE_COLUMNS, max(block_size(logits + 1), 16)
    parts = min(blocks(hidden, columns), most_parts)
    with scratch.scope():
        partials = scratch.take(torch.float32, tokens, parts, padded_logits)
        _write_and_project[(parts, blocks(tokens, tile_tokens))](
            output, weights, streams, matrix, partials, tokens, logits, count, hidden, padded_logits,
            columns, tile_tokens, num_warps=warps, num_stages=1,
        )  # fmt: skip
        _collapse[(tokens, 1 + (logits > count))](
            streams, partials, weights, out, *norm, *rule, logits, count, parts, padded_logits, padded_count,
            block_size(parts), **row_launch(hidden),
        )  # fmt: skip
