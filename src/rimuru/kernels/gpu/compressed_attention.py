"""Attention to a window of latents and to compressed entries, of which it reads only those that a row sees.

Rows choose apart, so a program takes some heads of one row, in prompts too. A small decode round also splits
both kinds of key among programs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.compressed_operands import Entries, Ring
from rimuru.kernels.gpu.attention import absorb, merge_splits, start_softmax
from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.indexer import find_sequence
from rimuru.kernels.gpu.kv_types import from_stored
from rimuru.kernels.gpu.overlap import overlapped, wait_then_admit
from rimuru.kernels.gpu.rings import find_rows, find_token, ring_operands
from rimuru.kernels.gpu.tiles import Tile
from rimuru.kernels.operands import Sequences, Tokens, Window
from rimuru.kernels.recurrent_operands import Round
from rimuru.kernels.scratch import Scratch

# `m` counts heads, and `n` keys.
_DECODE, _PROMPT, _FLOAT32 = Tile(16, 32, 0, 4, 2), Tile(32, 32, 0, 4, 2), Tile(16, 16, 0, 8, 1)
_DECODE_PROGRAMS, _MAX_SPLITS = 256, 16


@triton.jit
def _own_share(count: tl.tensor, split: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    share = tl.cdiv(count, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    return split * share, tl.minimum((split + 1) * share, count)


@triton.jit
def _absorb_latents(
    state: tl.tuple, query: tl.tensor, rows: tl.tensor, live: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    column = tl.arange(0, query.shape[1])[None, :]
    latents = from_stored(
        tl.load(rows[:, None] + column, live[:, None] & (column < SIZE), other=0), query.dtype
    )
    scores = tl.dot(query, tl.trans(latents), input_precision="ieee")
    return absorb(state, tl.where(live[None, :], scores, -float("inf")), latents, scale)


@overlapped
@triton.jit(do_not_specialize=["count", "page_index", "segment_stride", "decoding", "sequences"])
def _attend_compressed(
    latents: tl.tensor,
    segments: tl.tensor,
    count: tl.tensor,
    ring: tl.tensor,
    page_index: tl.tensor,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    segment_stride: tl.tensor,
    queries: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    row_starts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    decoding: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    lengths: tl.tensor,
    cache: tl.tensor,
    PAGE_ENTRIES: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    CHOSEN_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_then_admit()
    TILES: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    index, split, splits = tl.program_id(0) // TILES, tl.program_id(1), tl.num_programs(1)
    first_row, position, page, token, later = find_token(segments, count, page_index, index, segment_stride)
    if later < 0:
        return
    row, column = first_row + token, tl.arange(0, BLOCK_SIZE)[None, :]
    head = tl.program_id(0) % TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    place = index.to(tl.int64) * HEADS + head
    own, real = (
        queries + place[:, None] * SIZE + column,
        (head < HEADS)[:, None] & (column < SIZE),
    )
    query = tl.load(own, mask=real, other=0.0)
    state = start_softmax(sinks, head % HEADS, split == 0, BLOCK_SIZE)

    # The last splits take the window, since the first take the entries of a short context.
    first, end = _own_share(tl.minimum(position + token + 1, WINDOW), splits - 1 - split, BLOCK_N)
    fresh, kept = latents + first_row * STRIDE, page_pointer(ring, page)
    for start in range(first, end, BLOCK_N):
        age = start + tl.arange(0, BLOCK_N)
        rows = find_rows(fresh, kept, position, token - age, STRIDE, SLOTS, SIZE)
        state = _absorb_latents(state, query, rows, age < end, scale, SIZE)

    if cache is not None:
        seen = tl.load(positions + row) + 1 if chosen is None else tl.load(lengths + row)
        first, end = _own_share(seen // ENTRY_TOKENS, split, BLOCK_N)
        pages += tl.load(page_starts + find_sequence(row_starts, row.to(tl.int32), decoding, sequences))
        for start in range(first, end, BLOCK_N):
            slot = start + tl.arange(0, BLOCK_N)
            entry = (
                slot if chosen is None else tl.load(chosen + row * CHOSEN_STRIDE + slot, slot < end, other=0)
            )
            kv_page = tl.load(pages + entry // PAGE_ENTRIES, mask=slot < end, other=0)
            stored = page_pointer(cache, kv_page) + entry % PAGE_ENTRIES * SIZE
            state = _absorb_latents(state, query, stored, slot < end, scale, SIZE)

    weighted, top, total = state
    total = tl.maximum(total, 1e-30)  # a split may be empty
    if partials is None:
        tl.store(own, weighted / total[:, None], mask=real)
    else:
        part = place * splits + split
        tl.store(partials + part[:, None] * SIZE + column, weighted / total[:, None], mask=real)
        tl.store(log_totals + part, tl.maximum(top + tl.log2(total), -1e30), mask=head < HEADS)


def attend_compressed(
    query: Tensor,
    latents: Tensor,
    tokens: Tokens,
    sequences: Sequences,
    round_: Round,
    window: Window,
    ring: Ring,
    entries: Entries | None,
    scratch: Scratch,
) -> None:
    (heads, size), splits = query.shape[1:], 1
    if round_.packing is None:  # many rows run as a prompt does, and take no room for partial results
        splits = min(max(_DECODE_PROGRAMS // (round_.tokens * blocks(heads, _DECODE.m)), 1), _MAX_SPLITS)
    # FP8 entries are widened in shared memory, for which the larger tile leaves consumer cards no room.
    is_small = splits > 1 or heads <= 16 or (entries and entries.cache.values.dtype == torch.uint8)
    tile = _FLOAT32 if query.dtype == torch.float32 else _DECODE if is_small else _PROMPT
    programs = round_.tokens * blocks(heads, tile.m)
    selection = entries and entries.selection
    chosen, lengths = selection[:2] if selection else (None, None)
    cache = (
        (entries.cache.values, entries.cache.page_tokens, entries.entry_tokens) if entries else (None, 0, 0)
    )
    with scratch.scope():
        partials = log_totals = None
        if splits > 1:
            partials = scratch.take(torch.float32, round_.tokens, heads, splits, size)
            log_totals = scratch.take(torch.float32, round_.tokens, heads, splits)
        _attend_compressed[(programs, splits)](
            *ring_operands(latents, round_, ring), query, partials, log_totals, window.sinks,
            window.scale * math.log2(math.e), sequences.row_starts, sequences.page_starts, sequences.pages,
            sequences.decoding, len(sequences.lengths), tokens.positions, chosen, lengths, *cache,
            0 if chosen is None else chosen.stride(0), window.tokens, heads, max(block_size(size), 16),
            tile.m, tile.n, **tile.options,
        )  # fmt: skip
        if partials is not None and log_totals is not None:
            merge_splits(partials, log_totals, query)
