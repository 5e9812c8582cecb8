"""Attention to the tokens that an indexer has selected, which are the only ones that it reads.

Rows choose apart, so a program takes one row's query heads that share a KV head, in prompts too.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.attention import absorb, merge_splits, split_count, start_softmax
from rimuru.kernels.gpu.common import block_size, page_pointer
from rimuru.kernels.gpu.indexer import find_sequence
from rimuru.kernels.gpu.kv_types import from_stored
from rimuru.kernels.gpu.overlap import overlapped, wait_then_admit
from rimuru.kernels.gpu.tiles import decode_tile
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import KVLayer, Sequences
from rimuru.kernels.scratch import Scratch


@overlapped
@triton.jit(do_not_specialize=["decoding", "count"])
def _attend_selected(
    queries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    pool: tl.tensor,
    entries: tl.tensor,
    lengths: tl.tensor,
    row_starts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    decoding: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_then_admit()
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + row)
    share = tl.cdiv(length, splits * BLOCK_N) * BLOCK_N
    first = split * share
    end = tl.minimum(first + share, length)
    member, column = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_SIZE)[None, :]
    head = kv_head * GROUP + member
    source = queries + row.to(tl.int64) * QUERY_STRIDE + head[:, None] * SIZE + column
    real = (member < GROUP)[:, None] & (column < SIZE)
    query = tl.load(source, mask=real, other=0.0)
    pages += tl.load(page_starts + find_sequence(row_starts, row, decoding, count))
    entries += row.to(tl.int64) * ENTRY_STRIDE
    keys = pool + kv_head * PAGE_TOKENS * SIZE
    state = start_softmax(None, head, False, BLOCK_SIZE)
    for start in range(first, end, BLOCK_N):
        slot = start + tl.arange(0, BLOCK_N)
        entry = tl.load(entries + slot // ENTRY_TOKENS, mask=slot < end, other=0)
        position = entry * ENTRY_TOKENS + slot % ENTRY_TOKENS
        page = tl.load(pages + position // PAGE_TOKENS, mask=slot < end, other=0)
        stored = (page_pointer(keys, page) + position % PAGE_TOKENS * SIZE)[:, None] + column
        inside = (slot < end)[:, None] & (column < SIZE)
        key = from_stored(tl.load(stored, mask=inside, other=0), query.dtype)
        value = tl.load(stored + KV_HEADS * PAGE_TOKENS * SIZE, mask=inside, other=0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        scores = tl.where((slot < end)[None, :], scores, -float("inf"))
        state = absorb(state, scores, from_stored(value, query.dtype), scale)
    weighted, top, total = state
    total = tl.where(first < end, total, 1.0)  # a split may be empty, and all of a padding row's are
    part = (row.to(tl.int64) * (KV_HEADS * GROUP) + head) * splits + split
    if splits == 1:
        tl.store(out + part[:, None] * SIZE + column, weighted / total[:, None], mask=real)
    else:
        tl.store(partials + part[:, None] * SIZE + column, weighted / total[:, None], mask=real)
        tl.store(log_totals + part, tl.maximum(top + tl.log2(total), -1e30), mask=member < GROUP)


def attend_selected(
    query: Tensor,
    sequences: Sequences,
    selection: SelectedTokens,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
) -> None:
    rows, heads, size = query.shape
    group, padded_size = heads // kv.num_kv_heads, max(block_size(size), 16)
    tile = decode_tile(group, padded_size, query.dtype)
    splits = split_count(rows * kv.num_kv_heads)
    with scratch.scope():
        partials = scratch.take(torch.float32, rows if splits > 1 else 1, heads, splits, size)
        log_totals = scratch.take(torch.float32, *partials.shape[:-1])
        _attend_selected[(rows, kv.num_kv_heads, splits)](
            query, out, partials, log_totals, kv.values, *selection[:2], sequences.row_starts,
            sequences.page_starts, sequences.pages, sequences.decoding, len(sequences.lengths),
            scale * math.log2(math.e), query.stride(0), selection.entries.stride(0), selection.entry_tokens,
            group, kv.num_kv_heads, size, kv.page_tokens, padded_size, tile.m, tile.n, **tile.options,
        )  # fmt: skip
        if splits > 1:
            merge_splits(partials, log_totals, out)
