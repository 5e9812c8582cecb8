"""Attention over the last few tokens, which lie in a request's rings or earlier in the same segment."""

import math

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.attention import absorb, start_softmax
from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.segments import read_position, read_segment
from rimuru.kernels.gpu.tiles import decode_tile, prefill_tile
from rimuru.kernels.operands import Window
from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Round, StateLayer
from rimuru.scheduler.plan import MAX_DECODE_TOKENS

_CHUNK = tl.constexpr(CHUNK_TOKENS)
_REMEMBERED_AT_ONCE = 16


@triton.jit(do_not_specialize=["key_index", "value_index"])
def _attend_in_window(
    qkv: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    key_index: tl.tensor,
    value_index: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    chunks: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Tokens are numbered from the segment's start, so those in the rings have negative numbers."""
    segment, kv_head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_M
    if chunks is not None:
        first += tl.load(chunks + 2 * segment + 1) * (_CHUNK * GROUP)
        segment = tl.load(chunks + 2 * segment)
    segments += segment * ENTRY
    row, _, count, _, key_page = read_segment(segments, key_index)
    _, _, _, _, value_page = read_segment(segments, value_index)
    position = read_position(segments)
    if first >= count * GROUP:
        return

    column = tl.arange(0, BLOCK_SIZE)[None, :]
    qkv += row * STRIDE
    keys, values = page_pointer(pool, key_page), page_pointer(pool, value_page)
    # In a decode round, one program takes all of a segment's tiles in turn.
    for turn in range(tl.cdiv(count * GROUP, BLOCK_M) if chunks is None else 1):
        offset = first + turn * BLOCK_M
        entry = offset + tl.arange(0, BLOCK_M)
        token, head = tl.minimum(entry // GROUP, count - 1), kv_head * GROUP + entry % GROUP
        query = tl.load(qkv + (token * STRIDE + head * SIZE)[:, None] + column, mask=column < SIZE, other=0.0)
        state = start_softmax(sinks, head, True, BLOCK_SIZE)
        if sinks is None:  # a row may see nothing of its first block, and its top score must stay finite
            state = state[0], tl.maximum(state[1], -1e30), state[2]
        end = tl.minimum((offset + BLOCK_M - 1) // GROUP + 1, count)
        for start in range(tl.maximum(offset // GROUP + 1 - SLOTS, -position), end, BLOCK_N):
            seen = start + tl.arange(0, BLOCK_N)
            in_ring = (kv_head * SLOTS + (position + seen) % SLOTS) * SIZE
            fresh = qkv + seen * STRIDE + (KV_HEADS * GROUP + kv_head) * SIZE
            inside = (seen < end)[:, None] & (column < SIZE)
            key = tl.load(tl.where(seen < 0, keys + in_ring, fresh)[:, None] + column, inside, other=0.0)
            fresh += KV_HEADS * SIZE
            value = tl.load(tl.where(seen < 0, values + in_ring, fresh)[:, None] + column, inside, other=0.0)
            age = token[:, None] - seen[None, :]
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            state = absorb(state, tl.where((age >= 0) & (age < SLOTS), scores, -float("inf")), value, scale)
        weighted, _top, total = state
        target = out + (((row + token) * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + column
        tl.store(target, weighted / total[:, None], mask=(entry < count * GROUP)[:, None] & (column < SIZE))


@triton.jit(do_not_specialize=["key_index", "value_index"])
def _remember(
    qkv: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    key_index: tl.tensor,
    value_index: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    segments += tl.program_id(0) * ENTRY
    head = tl.program_id(1)  # keys, then values
    row, _, count, _, page = read_segment(segments, tl.where(head < KV_HEADS, key_index, value_index))
    age = (tl.program_id(2) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    token, column = count - 1 - age, tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (token >= 0) & (age < SLOTS) & (column < SIZE)
    entries = tl.load(qkv + (row + token) * STRIDE + (KV_HEADS * GROUP + head) * SIZE + column, mask=inside)
    slot = head % KV_HEADS * SLOTS + (read_position(segments) + token) % SLOTS
    tl.store(page_pointer(pool, page) + slot * SIZE + column, entries, mask=inside)


def attend_in_window(qkv: Tensor, round_: Round, window: Window, state: StateLayer, out: Tensor) -> None:
    (heads, size), segments = out.shape[1:], round_.segments
    kv_heads, padded_size = (qkv.shape[1] - heads) // 2, max(block_size(size), 16)
    group = heads // kv_heads
    operands = (
        qkv, segments, state.pool.view(qkv.dtype), state.ssm_index, state.conv_index, qkv.stride(0),
        segments.stride(0), group, kv_heads, size, window.tokens, padded_size,
    )  # fmt: skip
    if round_.packing is None:
        chunks, tile = None, decode_tile(group, padded_size, qkv.dtype)
        newest = at_once = MAX_DECODE_TOKENS
        grid = (len(segments), kv_heads, 1)
    else:
        chunks, tile = round_.packing.chunks, prefill_tile(padded_size, qkv.dtype)
        newest, at_once = window.tokens, _REMEMBERED_AT_ONCE
        grid = (len(chunks), kv_heads, CHUNK_TOKENS * group // tile.m)
    _attend_in_window[grid](
        *operands, chunks, window.sinks, window.scale * math.log2(math.e), out, tile.m, tile.n, **tile.options
    )
    _remember[(len(segments), 2 * kv_heads, blocks(newest, at_once))](*operands, at_once, num_warps=1)
