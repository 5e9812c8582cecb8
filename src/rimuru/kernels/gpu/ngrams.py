"""The n-gram block. Only a segment's first chunk reads a state, so that one may overwrite it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, page_pointer, silu
from rimuru.kernels.gpu.residual import row_launch
from rimuru.kernels.gpu.segments import (
    CHUNK,
    chunk_end,
    chunk_grid,
    find_chunk,
    load_rows,
    read_segment,
    writes_state,
)
from rimuru.kernels.ngram_operands import LEAST_AGREEMENT, Hashing, NgramNorms
from rimuru.kernels.recurrent_operands import Round, StateLayer

_LEAST_AGREEMENT = tl.constexpr(LEAST_AGREEMENT)
_CONV_CHANNELS, _PROMPT_TOKENS = 128, 16


@triton.jit
def _token_ids(
    ids: tl.tensor,
    sampled: tl.tensor,
    old: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    resumed: tl.tensor,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    known = load_rows(ids, old, token, wanted, resumed, 1, 1).to(tl.int64)
    known = tl.where(known < 0, tl.load(sampled - known - 1, mask=known < 0, other=0), known)
    return tl.where((token >= 0) | resumed, known, BOUNDARY)


@triton.jit(do_not_specialize=["page_index"])
def _hash_ngrams(
    ids: tl.tensor,
    sampled: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    pool: tl.tensor,
    page_index: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    BOUNDARY: tl.constexpr,
    ENTRY: tl.constexpr,
    KEPT: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    entry, first = find_chunk(segments, chunks, ENTRY)
    row, _, count, resumed, page = read_segment(entry, page_index)
    if first >= count:
        return
    ids += row
    old = page_pointer(pool, page) + KEPT
    back = tl.arange(0, BLOCK_KEPT) - KEPT
    kept = (back < 0) & (first == 0) & writes_state(entry)
    latest = _token_ids(ids, sampled, old, count + back, kept, resumed, BOUNDARY)

    for start in range(first, chunk_end(chunks, first, count), CHUNK):
        token, head = start + tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK_HEADS)[None, :]
        live, cut = token < count, token < 0
        newest = _token_ids(ids, sampled, old, token, live, resumed, BOUNDARY)
        mixed = tl.broadcast_to(newest * tl.load(multipliers), (CHUNK, BLOCK_HEADS))
        for age in tl.static_range(1, KEPT + 1):
            earlier = _token_ids(ids, sampled, old, token - age, live, resumed, BOUNDARY)
            cut |= earlier == BOUNDARY
            term = tl.where(cut, BOUNDARY, earlier) * tl.load(multipliers + age)
            mixed ^= tl.where(head >= (age - 1) * (HEADS // KEPT), term, 0)
        size = tl.load(sizes + head, mask=head < HEADS, other=1)
        offset = tl.load(offsets + head, mask=head < HEADS, other=0)
        tl.store(out + (row + token) * HEADS + head, mixed % size + offset, mask=live & (head < HEADS))
    tl.debug_barrier()
    tl.store(old + back, latest, mask=kept)


@triton.jit
def _normed(
    values: tl.tensor, gains: tl.tensor, inside: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr
) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * tl.load(gains, mask=inside, other=0.0)


@triton.jit
def _gate_ngrams(
    projected: tl.tensor,
    streams: tl.tensor,
    key_gain: tl.tensor,
    query_gain: tl.tensor,
    conv_gain: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    place, inside = tl.program_id(1) * HIDDEN + column, column < HIDDEN
    projected += token * ((STREAMS + 1) * HIDDEN)
    streams += token * (STREAMS * HIDDEN)
    key = tl.load(projected + place, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(projected + STREAMS * HIDDEN + column, mask=inside, other=0.0).to(tl.float32)
    stream = tl.load(streams + place, mask=inside, other=0.0).to(tl.float32)
    key = _normed(key, key_gain + place, inside, eps, HIDDEN)
    agreement = tl.sum(key * _normed(stream, query_gain + place, inside, eps, HIDDEN)) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(agreement), _LEAST_AGREEMENT))
    gated = tl.sigmoid(tl.where(agreement < 0, -root, tl.where(agreement > 0, root, 0.0))) * value
    tl.store(streams + place, stream + gated, mask=inside)
    tl.store(projected + place, _normed(gated, conv_gain + place, inside, eps, HIDDEN), mask=inside)


@triton.jit(do_not_specialize=["page_index"])
def _convolve_ngrams(
    inputs: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    pool: tl.tensor,
    page_index: tl.tensor,
    weights: tl.tensor,
    streams: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    KEPT: tl.constexpr = (TAPS - 1) * DILATION
    entry, first = find_chunk(segments, chunks, ENTRY)
    row, _, count, resumed, page = read_segment(entry, page_index)
    if first >= count:
        return
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = channel < CHANNELS
    new = inputs + row * STRIDE + channel
    old = page_pointer(pool, page) + KEPT * CHANNELS + channel
    back = tl.arange(0, BLOCK_KEPT)[:, None] - KEPT
    kept = inside & (back < 0) & (first == 0) & writes_state(entry)
    latest = load_rows(new, old, count + back, kept, resumed, STRIDE, CHANNELS)
    for start in range(first, chunk_end(chunks, first, count), BLOCK_T):
        token = start + tl.arange(0, BLOCK_T)[:, None]
        live = inside & (token < count)
        total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for tap in tl.static_range(TAPS):
            values = load_rows(new, old, token + (tap * DILATION - KEPT), live, resumed, STRIDE, CHANNELS)
            weight = tl.load(weights + tap * CHANNELS + channel, mask=inside, other=0.0)
            total += values.to(tl.float32) * weight.to(tl.float32)
        target = streams + (row + token) * CHANNELS + channel
        tl.store(target, tl.load(target, mask=live, other=0.0).to(tl.float32) + silu(total), mask=live)
    tl.debug_barrier()
    tl.store(old + back * CHANNELS, latest, mask=kept)


def hash_ngrams(
    ids: Tensor, sampled: Tensor, round_: Round, hashing: Hashing, state: StateLayer, out: Tensor
) -> None:
    """`out` may be in pinned host memory."""
    (programs, chunks), kept, heads = chunk_grid(round_), len(hashing.multipliers) - 1, out.shape[1]
    _hash_ngrams[(programs,)](
        ids, sampled, round_.segments, chunks, state.pool.view(torch.int32), state.conv_index, *hashing[:3],
        out, hashing.boundary, round_.segments.stride(0), kept, heads, block_size(kept), block_size(heads),
    )  # fmt: skip


def gate_ngrams(projected: Tensor, norms: NgramNorms, streams: Tensor) -> None:
    tokens, count, hidden = streams.shape
    _gate_ngrams[(tokens, count)](
        projected, streams, *(norm.weight for norm in norms), norms.key.eps, count, **row_launch(hidden)
    )


def convolve_ngrams(
    inputs: Tensor, round_: Round, weights: Tensor, dilation: int, state: StateLayer, streams: Tensor
) -> None:
    (programs, chunks), (taps, channels) = chunk_grid(round_), weights.shape
    _convolve_ngrams[(programs, blocks(channels, _CONV_CHANNELS))](
        inputs, round_.segments, chunks, state.pool.view(inputs.dtype), state.ssm_index, weights, streams,
        inputs.stride(0), round_.segments.stride(0), taps, dilation, channels,
        block_size((taps - 1) * dilation), _CONV_CHANNELS, 1 if chunks is None else _PROMPT_TOKENS,
    )  # fmt: skip
