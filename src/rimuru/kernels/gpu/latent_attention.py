"""Attention to latents as they lie in KV pages, where each is both the key and the value of all heads.

A program takes some heads of one row, and a split of its context. Programs that differ only in heads are
neighbours, so all but the first find the latents in the L2 cache.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.attention import absorb, start_softmax
from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.indexer import find_sequence
from rimuru.kernels.gpu.kv_types import from_stored
from rimuru.kernels.gpu.latents import load_rotated
from rimuru.kernels.gpu.overlap import overlapped, take_turn, wait_then_admit
from rimuru.kernels.gpu.tiles import Tile
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.latent_operands import Absorbed, Tails
from rimuru.kernels.operands import KVLayer, Sequences, Tokens
from rimuru.kernels.scratch import Scratch

_PROGRAMS, _MAX_SPLITS = 256, 128  # contexts are split until there are about this many programs
_MERGED_COLUMNS = 64  # by a program


def _tile(dtype: torch.dtype, stored: torch.dtype) -> Tile:
    """`m` counts heads, and `n` tokens. FP8 pages take shared memory both as stored and as widened."""
    if dtype == torch.float32:
        return Tile(16, 16, 0, 8, 1)
    return Tile(16, 32 if stored == torch.uint8 else 64, 0, 4, 2)


@triton.jit
def _split_context(
    row: tl.tensor,
    splits: tl.tensor,
    positions: tl.tensor,
    kv_pages: tl.tensor,
    lengths: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """The tokens that the row sees, and those in each split but the last."""
    if lengths is None:
        length = tl.where(tl.load(kv_pages + row) >= 0, tl.load(positions + row) + 1, 0)
    else:
        length = tl.load(lengths + row)
    return length, tl.maximum(tl.cdiv(length, splits * BLOCK_N), 1) * BLOCK_N


@overlapped
@triton.jit(do_not_specialize=["first_row", "decoding", "count"])
def _attend_latents(
    queries: tl.tensor,
    query_tails: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    kv_pages: tl.tensor,
    entries: tl.tensor,
    lengths: tl.tensor,
    row_starts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    first_row: tl.tensor,
    decoding: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_then_admit()
    own, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    row = first_row + tl.program_id(1)
    length, share = _split_context(row, splits, positions, kv_pages, lengths, BLOCK_N)
    first = split * share
    if first >= length:
        return
    end = tl.minimum(first + share, length)
    head = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    loaded = tl.minimum(head, HEADS - 1)[:, None]
    column, within = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_TAIL)[None, :]
    query = tl.load(queries + (own * HEADS + loaded) * RANK + column, mask=column < RANK, other=0.0)
    if TAIL > 0:
        query_tails += own * ROW_STRIDE + loaded * HEAD_STRIDE
        query_tail = load_rotated(query_tails, table, tl.load(positions + row), within, TAIL, INTERLEAVED)
        query_tail = query_tail.to(query.dtype)
    pages += tl.load(page_starts + find_sequence(row_starts, row, decoding, count))

    state = start_softmax(None, head, False, BLOCK_RANK)
    for start in range(first, end, BLOCK_N):
        slot = start + tl.arange(0, BLOCK_N)
        position = tl.minimum(slot, end - 1)  # beyond the end lie old bytes, so the last token stands in
        if entries is not None:
            entry = tl.load(entries + row.to(tl.int64) * ENTRY_STRIDE + position // ENTRY_TOKENS)
            position = entry * ENTRY_TOKENS + position % ENTRY_TOKENS
        page = tl.load(pages + position // PAGE_TOKENS)
        stored = (page_pointer(pool, page) + position % PAGE_TOKENS * (RANK + TAIL))[:, None]
        latent = from_stored(tl.load(stored + column, mask=column < RANK, other=0), query.dtype)
        scores = tl.dot(query, tl.trans(latent), input_precision="ieee")
        if TAIL > 0:
            tail = from_stored(tl.load(stored + RANK + within, mask=within < TAIL, other=0), query.dtype)
            scores = tl.dot(query_tail, tl.trans(tail), scores, input_precision="ieee")
        state = absorb(state, tl.where((slot < end)[None, :], scores, -float("inf")), latent, scale)

    weighted, top, total = state
    part = (own * HEADS + head) * splits + split
    target, real = part[:, None] * RANK + column, (head < HEADS)[:, None] & (column < RANK)
    if splits == 1:
        tl.store(out + target, weighted / total[:, None], mask=real)
    else:
        tl.store(partials + target, weighted / total[:, None], mask=real)
        tl.store(log_totals + part, top + tl.log2(total), mask=head < HEADS)


@overlapped
@triton.jit(do_not_specialize=["first_row", "splits"])
def _merge_latents(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    kv_pages: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.tensor,
    splits: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    take_turn()
    length, share = _split_context(
        first_row + tl.program_id(0), splits, positions, kv_pages, lengths, BLOCK_N
    )
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, column = tl.arange(0, BLOCK_SPLITS), tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    part, written = head * splits + split, split * share < length
    log_total = tl.load(log_totals + part, mask=written, other=-1e30)
    inside = written[:, None] & (column < RANK)[None, :]
    partial = tl.load(partials + part[:, None] * RANK + column[None, :], mask=inside, other=0.0)
    shares = tl.exp2(log_total - tl.max(log_total))
    tl.store(
        out + head * RANK + column, tl.sum(partial * shares[:, None], 0) / tl.sum(shares), mask=column < RANK
    )


def attend_latents(
    query: Absorbed,
    tokens: Tokens,
    sequences: Sequences,
    selection: SelectedTokens | None,
    tails: Tails,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
) -> None:
    (rows, heads, rank), (entries, lengths, entry_tokens) = out.shape, selection or (None, None, 1)
    tile, padded_rank = _tile(out.dtype, kv.values.dtype), max(block_size(rank), 16)
    groups = blocks(heads, tile.m)
    splits = min(max(_PROGRAMS // (rows * groups), 1), _MAX_SPLITS)
    with scratch.scope():
        partials = scratch.take(torch.float32, rows if splits > 1 else 1, heads, splits, rank)
        log_totals = scratch.take(torch.float32, *partials.shape[:-1])
        _attend_latents[(groups, rows, splits)](
            query.latents, query.tails, out, partials, log_totals, kv.values, tails.table, tokens.positions,
            tokens.kv_pages, entries, lengths, sequences.row_starts, sequences.page_starts, sequences.pages,
            query.first_row, sequences.decoding, len(sequences.lengths), scale * math.log2(math.e),
            *query.tails.stride()[:2], 0 if entries is None else entries.stride(0), entry_tokens, heads, rank,
            tails.size, tails.interleaved, kv.page_tokens, padded_rank, block_size(max(tails.size, 16)),
            tile.m, tile.n, **tile.options,
        )  # fmt: skip
        if splits > 1:
            # A program merges as many values whether there are few splits or many.
            padded_splits = _MAX_SPLITS if splits > 16 else 16
            columns = min(_MERGED_COLUMNS * _MAX_SPLITS // padded_splits, padded_rank)
            _merge_latents[(rows, heads, blocks(rank, columns))](
                partials, log_totals, out, tokens.positions, tokens.kv_pages, lengths, query.first_row,
                splits, rank, tile.n, columns, padded_splits,
            )  # fmt: skip
