"""The causal conv of a recurrent layer. A program takes a key head's worth of channels of a few tokens."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, page_pointer, silu
from rimuru.kernels.gpu.overlap import overlapped, prefetch, take_turn
from rimuru.kernels.gpu.segments import load_rows, read_segment, writes_state
from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, L2_EPS, Heads, Recurrence, Round, StateLayer

_L2_EPS = tl.constexpr(L2_EPS)
_PROMPT_TOKENS, _PROMPT_WARPS = 16, 4


@overlapped
@triton.jit(do_not_specialize=["page_index"])
def _convolve(
    projected: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    pool: tl.tensor,
    page_index: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    UNIT_LENGTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    if tl.program_id(0) < TAPS and tl.program_id(1) == 0:
        prefetch(weights + tl.program_id(0) * CHANNELS, CHANNELS)
    take_turn()
    PARTS: tl.constexpr = (CHANNELS + SIZE - 1) // SIZE
    KEY_WIDTH: tl.constexpr = KEY_HEADS * SIZE
    segment, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    first = 0
    if chunks is not None:
        first = (tl.load(chunks + 2 * segment + 1) * tl.num_programs(1) + tl.program_id(1)) * BLOCK_T
        segment = tl.load(chunks + 2 * segment)
    row, start, count, resumed, page = read_segment(segments + segment * ENTRY, page_index)
    if first >= count:
        return

    column = tl.arange(0, BLOCK_SIZE)[None, :]
    channel = part * SIZE + column
    inside = (column < SIZE) & (channel < CHANNELS)
    new = projected + row * STRIDE + channel
    old = page_pointer(pool, page) + (TAPS - 1) * CHANNELS + channel

    # Only a segment's first block reads the page, so that one may overwrite it.
    back = tl.arange(0, BLOCK_KEPT)[:, None] + (1 - TAPS)
    kept = inside & (back < 0) & (first == 0) & writes_state(segments + segment * ENTRY)
    latest = load_rows(new, old, count + back, kept, resumed, STRIDE, CHANNELS)
    # Weights are loaded for every token, since spreading one row over the warps would stall each tap.
    each = tl.broadcast_to(channel, (BLOCK_T, BLOCK_SIZE))

    # In a decode round, one program takes all of a segment's tokens in turn.
    for turn in range(count if chunks is None else 1):
        token = first + turn + tl.arange(0, BLOCK_T)[:, None]
        live = inside & (token < count)
        total = tl.zeros((BLOCK_T, BLOCK_SIZE), tl.float32)
        if bias is not None:
            total += tl.load(bias + each, mask=live, other=0.0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = load_rows(new, old, token + (tap + 1 - TAPS), live, resumed, STRIDE, CHANNELS)
            weight = tl.load(weights + tap * CHANNELS + each, mask=live, other=0.0)
            total += inputs.to(tl.float32) * weight.to(tl.float32)

        total = silu(total)
        if part < 2 * KEY_HEADS:
            if UNIT_LENGTH:
                total *= tl.rsqrt(tl.sum(total * total, 1)[:, None] + _L2_EPS)
            entry = (start + token) * KEY_WIDTH + channel
            tl.store(queries + entry, total, mask=live & (part < KEY_HEADS))
            tl.store(keys + entry - KEY_WIDTH, total, mask=live & (part >= KEY_HEADS))
        else:
            entry = (start + token) * (CHANNELS - 2 * KEY_WIDTH) + channel
            tl.store(values + entry - 2 * KEY_WIDTH, total, mask=live)

    tl.debug_barrier()
    tl.store(old + back * CHANNELS, latest, mask=kept)


def convolve(projected: Tensor, round_: Round, layer: Recurrence, state: StateLayer, out: Heads) -> None:
    (taps, channels), size = layer.conv.shape, layer.key_size
    parts, kept = blocks(channels, size), block_size(taps - 1)
    if round_.packing is None:
        chunks, tokens, warps, grid = None, 1, 1, (len(round_.segments) * parts, 1)
    else:
        chunks, tokens, warps = round_.packing.chunks, max(_PROMPT_TOKENS, kept), _PROMPT_WARPS
        grid = (len(chunks) * parts, CHUNK_TOKENS // tokens)
    _convolve[grid](
        projected, round_.segments, chunks, state.pool.view(projected.dtype), state.conv_index, layer.conv,
        layer.conv_bias, *out, projected.stride(0), round_.segments.stride(0), taps, channels,
        layer.key_heads, size, layer.delta, block_size(size), kept, tokens, num_warps=warps,
    )  # fmt: skip
