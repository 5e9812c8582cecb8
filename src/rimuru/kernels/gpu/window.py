"""Attention over the last few tokens, which lie in a request's rings or earlier in the same segment."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.attention import absorb, merge_splits, split_count, start_softmax
from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.overlap import overlapped, take_turn, wait_then_admit
from rimuru.kernels.gpu.segments import read_pages, read_position, read_segment, writes_state
from rimuru.kernels.gpu.tiles import decode_tile, window_prefill_tile
from rimuru.kernels.operands import Window
from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Round, StateLayer
from rimuru.kernels.scratch import Scratch

_CHUNK = tl.constexpr(CHUNK_TOKENS)
_REMEMBERED_AT_ONCE, _REMEMBERED_DECODING = 16, 8
_LEAST_SPLIT_TOKENS = 64


@triton.jit
def _in_pages(
    pool: tl.tensor,
    segment: tl.tensor,
    index: tl.tensor,
    kv_head: tl.tensor,
    slot: tl.tensor,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Where slots of a ring that grows begin. The table has an entry for every slot, filled or not."""
    page = read_pages(segment, index + 2 * (slot // PAGE_TOKENS))
    return page_pointer(pool, page) + (kv_head * PAGE_TOKENS + slot % PAGE_TOKENS) * SIZE


@overlapped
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
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    chunks: tl.tensor,
    ahead: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Tokens are numbered from the segment's start, so those in the rings have negative numbers.

    With `log_totals`, the last axis of the grid splits the window, and `out` takes each split's result.
    """
    wait_then_admit()
    segment, kv_head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_M
    split, splits = 0, 1
    if log_totals is not None:
        first, split, splits = 0, tl.program_id(2), tl.num_programs(2)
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
        state = start_softmax(sinks, head, split == 0, BLOCK_SIZE)
        # A row may see nothing of its first block, and its top score must stay finite.
        if sinks is None or log_totals is not None:
            state = state[0], tl.maximum(state[1], -1e30), state[2]
        end = tl.minimum((offset + BLOCK_M - 1) // GROUP + 1, count)
        last = token
        if ahead is not None:  # these rows may lie beyond the segment, but never beyond its span
            last += tl.load(ahead + row + token)
            end = tl.max(last) + 1
        oldest = tl.maximum(offset // GROUP + 1 - SLOTS, -position)
        if log_totals is not None:
            share = tl.cdiv(end - oldest, splits * BLOCK_N) * BLOCK_N
            oldest += split * share
            end = tl.minimum(oldest + share, end)
        for start in range(oldest, end, BLOCK_N):
            seen = start + tl.arange(0, BLOCK_N)
            slot = (position + seen) % SLOTS
            if PAGE_TOKENS:
                old_key = _in_pages(pool, segments, key_index, kv_head, slot, SIZE, PAGE_TOKENS)
                old_value = _in_pages(pool, segments, value_index, kv_head, slot, SIZE, PAGE_TOKENS)
            else:
                in_ring = (kv_head * SLOTS + slot) * SIZE
                old_key, old_value = keys + in_ring, values + in_ring
            fresh = qkv + seen * STRIDE + (KV_HEADS * GROUP + kv_head) * SIZE
            inside = (seen < end)[:, None] & (column < SIZE)
            key = tl.load(tl.where(seen < 0, old_key, fresh)[:, None] + column, inside, other=0.0)
            fresh += KV_HEADS * SIZE
            value = tl.load(tl.where(seen < 0, old_value, fresh)[:, None] + column, inside, other=0.0)
            visible = (seen[None, :] <= last[:, None]) & (token[:, None] - seen[None, :] < SLOTS)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            state = absorb(state, tl.where(visible, scores, -float("inf")), value, scale)
        weighted, top, total = state
        part, live = ((row + token) * (KV_HEADS * GROUP) + head) * splits + split, entry < count * GROUP
        if log_totals is not None:
            total = tl.maximum(total, 1e-30)  # a row may see nothing of a split
            tl.store(log_totals + part, top + tl.log2(total), mask=live)
        target = out + (part * SIZE)[:, None] + column
        tl.store(target, weighted / total[:, None], mask=live[:, None] & (column < SIZE))


@overlapped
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
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    take_turn()
    segments += tl.program_id(0) * ENTRY
    head = tl.program_id(1)  # keys, then values
    index = tl.where(head < KV_HEADS, key_index, value_index)
    row, _, count, _, page = read_segment(segments, index)
    position, column = read_position(segments), tl.arange(0, BLOCK_SIZE)[None, :]
    qkv += (KV_HEADS * GROUP + head) * SIZE
    # In a decode round, one program takes all of a segment's tokens in turn.
    for first in range(tl.program_id(2) * BLOCK_T, tl.minimum(count, SLOTS), tl.num_programs(2) * BLOCK_T):
        age = (first + tl.arange(0, BLOCK_T))[:, None]
        token = count - 1 - age
        inside = (token >= 0) & (age < SLOTS) & (column < SIZE) & writes_state(segments)
        entries = tl.load(qkv + (row + token) * STRIDE + column, mask=inside)
        slot = (position + token) % SLOTS
        if PAGE_TOKENS:
            target = _in_pages(pool, segments, index, head % KV_HEADS, tl.maximum(slot, 0), SIZE, PAGE_TOKENS)
        else:
            target = page_pointer(pool, page) + (head % KV_HEADS * SLOTS + slot) * SIZE
        tl.store(target + column, entries, mask=inside)


def _operands(qkv: Tensor, heads: int, round_: Round, window: Window, state: StateLayer) -> tuple:
    kv_heads, size, segments = (qkv.shape[1] - heads) // 2, qkv.shape[2], round_.segments
    return (
        qkv, segments, state.pool.view(qkv.dtype), state.ssm_index, state.conv_index, qkv.stride(0),
        segments.stride(0), heads // kv_heads, kv_heads, size, window.tokens, window.page_tokens,
        max(block_size(size), 16),
    )  # fmt: skip


def fill_window(qkv: Tensor, heads: int, round_: Round, window: Window, state: StateLayer) -> None:
    newest = at_once = _REMEMBERED_DECODING
    if round_.packing is not None:
        newest, at_once = window.tokens, _REMEMBERED_AT_ONCE
    grid = len(round_.segments), qkv.shape[1] - heads, blocks(newest, at_once)
    _remember[grid](*_operands(qkv, heads, round_, window, state), at_once, num_warps=1)


def attend_in_window(
    qkv: Tensor, round_: Round, window: Window, state: StateLayer, out: Tensor, scratch: Scratch
) -> None:
    (heads, size), segments = out.shape[1:], round_.segments
    kv_heads, operands = (qkv.shape[1] - heads) // 2, _operands(qkv, heads, round_, window, state)
    group, padded_size, splits = heads // kv_heads, operands[-1], 0
    if round_.packing is None:
        chunks, tile = None, decode_tile(group, padded_size, qkv.dtype)
        if window.page_tokens:  # such a window is too long for one program
            splits = min(split_count(len(segments) * kv_heads), blocks(window.tokens, _LEAST_SPLIT_TOKENS))
        grid = (len(segments), kv_heads, splits or 1)
    else:
        chunks, tile = round_.packing.chunks, window_prefill_tile(padded_size, qkv.dtype)
        grid = (len(chunks), kv_heads, CHUNK_TOKENS * group // tile.m)
    with scratch.scope():
        results, log_totals = out, None
        if splits:
            results = scratch.take(torch.float32, round_.tokens, heads, splits, size)
            log_totals = scratch.take(torch.float32, round_.tokens, heads, splits)
        _attend_in_window[grid](
            *operands, chunks, None if chunks is None else window.ahead, window.sinks,
            window.scale * math.log2(math.e), results, log_totals, tile.m, tile.n, **tile.options,
        )  # fmt: skip
        if log_totals is not None:
            merge_splits(results, log_totals, out)
    fill_window(qkv, heads, round_, window, state)
