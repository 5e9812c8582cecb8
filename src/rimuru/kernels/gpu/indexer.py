"""An indexer's keys, and its choice among them. Rows whose context is within the budget read no key."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.kv_types import from_stored, to_stored
from rimuru.kernels.gpu.overlap import overlapped, take_turn, wait_then_admit
from rimuru.kernels.gpu.rope import mrope_operands, shifted
from rimuru.kernels.gpu.segments import (
    CHUNK,
    chunk_end,
    chunk_grid,
    find_chunk,
    read_position,
    read_segment,
    writes_state,
)
from rimuru.kernels.gpu.top_entries import choose_entries
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import KVLayer, Rotary, Sequences, Tokens
from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Round, StateLayer
from rimuru.kernels.scratch import Scratch

_MOST_SCORES = 1 << 25  # that are held at a time: rows are taken in slices
_TILE_BYTES = 1 << 14
_SCORE_PROGRAMS, _MAX_SPLITS = 1024, 128  # contexts are split until there are about this many programs


@triton.jit
def _sum_keys(
    keys: tl.tensor,
    old: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Of the entries that begin at `start` in a segment, as far as it goes. `old` has what came before it."""
    total = tl.load(old + 0 * start, mask=wanted & (start < 0), other=0.0)
    for member in tl.static_range(ENTRY_TOKENS):
        token = start + member
        inside = wanted & (token >= 0) & (token < count)
        total += tl.load(keys + token * STRIDE, mask=inside, other=0.0).to(tl.float32)
    return total


@overlapped
@triton.jit(do_not_specialize=["page_index"])
def _pool_keys(
    keys: tl.tensor,
    kv_pages: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    states: tl.tensor,
    page_index: tl.tensor,
    table: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    index: tl.tensor,
    offsets: tl.tensor,
    AXIS_PAIRS: tl.constexpr,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    take_turn()
    segment, first = find_chunk(segments, chunks, ENTRY)
    row, _, count, _, page = read_segment(segment, page_index)
    if first >= count:
        return
    HALF: tl.constexpr = ROTATED // 2
    position, column = read_position(segment), tl.arange(0, BLOCK_SIZE)[None, :]
    inside, turns = column < SIZE, column < ROTATED
    partner = tl.where(column < HALF, column + HALF, column - HALF)
    keys += row * STRIDE
    old = page_pointer(states, page)

    # Only a segment's first chunk reads the state, so that one may overwrite it.
    unfinished = tl.zeros((1, 1), tl.int32) + count - (position + count) % ENTRY_TOKENS
    kept = inside & (first == 0) & writes_state(segment)
    latest = _sum_keys(keys + column, old + column, unfinished, count, kept, STRIDE, ENTRY_TOKENS)

    for chunk in range(first, chunk_end(chunks, first, count), CHUNK):
        # The entries that end in this chunk.
        start = (
            chunk - (position + chunk) % ENTRY_TOKENS + tl.arange(0, BLOCK_ENTRIES)[:, None] * ENTRY_TOKENS
        )
        ends = start + ENTRY_TOKENS <= tl.minimum(chunk + CHUNK, count)
        own = _sum_keys(keys + column, old + column, start, count, ends & inside, STRIDE, ENTRY_TOKENS)
        other = _sum_keys(keys + partner, old + partner, start, count, ends & turns, STRIDE, ENTRY_TOKENS)
        factor = tl.rsqrt(tl.sum(own * own, 1)[:, None] / (SIZE * ENTRY_TOKENS**2) + eps) / ENTRY_TOKENS
        own *= factor * tl.load(gain + column, mask=inside, other=0.0)
        other *= factor * tl.load(gain + partner, mask=turns, other=0.0)
        kv_page = tl.load(kv_pages + row + start + (ENTRY_TOKENS - 1), mask=ends, other=-1)
        # The warm-up's prompt is all padding, and may be longer than the table.
        pair, last = tl.minimum(column, partner), row + start + (ENTRY_TOKENS - 1)
        turned = shifted(position + start, offsets, 2 * last + 1, pair, ends & turns, AXIS_PAIRS)
        angles = table + turned.to(tl.int64) * ROTATED + pair
        cos = tl.load(angles, mask=(kv_page >= 0) & turns, other=1.0)
        sin = tl.load(angles + HALF, mask=(kv_page >= 0) & turns, other=0.0)
        rotated = own * cos + tl.where(column < HALF, -other, other) * sin
        target = (
            page_pointer(index, kv_page) + (position + start) // ENTRY_TOKENS % PAGE_ENTRIES * SIZE + column
        )
        tl.store(target, to_stored(rotated, index.dtype.element_ty), mask=inside & (kv_page >= 0))
    tl.debug_barrier()
    tl.store(old + column, latest, mask=kept)


@triton.jit
def find_sequence(row_starts: tl.tensor, row: tl.tensor, decoding: tl.tensor, count: tl.tensor) -> tl.tensor:
    """That a row belongs to, among `count`."""
    sequence = tl.minimum(row, decoding)
    above = tl.where(row < decoding, sequence, count)
    while above - sequence > 1:
        middle = (sequence + above) // 2
        reached = tl.load(row_starts + middle) <= row
        sequence = tl.where(reached, middle, sequence)
        above = tl.where(reached, above, middle)
    return sequence


@overlapped
@triton.jit(do_not_specialize=["first_row", "end_row", "decoding", "count"])
def _score(
    queries: tl.tensor,
    index: tl.tensor,
    scores: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    decoding: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    weights: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    SCORE_STRIDE: tl.constexpr,
    MOST_CHOSEN: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A row's scores go as far as those of the tile's last row of its sequence."""
    wait_then_admit()
    low = first_row + tl.program_id(0) * BLOCK_T
    high = tl.minimum(low + BLOCK_T, end_row)
    member, column = tl.arange(0, BLOCK_T * BLOCK_HEADS)[None, :], tl.arange(0, BLOCK_SIZE)
    owner, head = low + member // BLOCK_HEADS, member % BLOCK_HEADS
    source = queries + owner.to(tl.int64) * QUERY_STRIDE + head * SIZE + column[:, None]
    query = tl.load(source, mask=(owner < high) & (head < HEADS) & (column < SIZE)[:, None], other=0.0)
    factor = 1.0
    if weights is not None:
        own = weights + owner.to(tl.int64) * WEIGHT_STRIDE + head
        factor = tl.load(own, mask=(owner < high) & (head < HEADS), other=0.0).to(tl.float32)
    row = low + tl.arange(0, BLOCK_T)[None, :]
    scores += (row - first_row).to(tl.int64) * SCORE_STRIDE
    last = find_sequence(row_starts, high - 1, decoding, count)
    for sequence in range(find_sequence(row_starts, low, decoding, count), last + 1):
        end = tl.load(row_starts + sequence + 1)
        mine = (row >= tl.load(row_starts + sequence)) & (row < tl.minimum(end, high))
        whole = (tl.load(lengths + sequence) - tl.maximum(end - high, 0)) // ENTRY_TOKENS
        whole = tl.where(whole > MOST_CHOSEN, whole, 0)
        listed = pages + tl.load(page_starts + sequence)
        for start in range(tl.program_id(1) * BLOCK_N, whole, tl.num_programs(1) * BLOCK_N):
            entry = start + tl.arange(0, BLOCK_N)[:, None]
            page = tl.load(listed + entry // PAGE_ENTRIES, mask=entry < whole, other=0)
            stored = page_pointer(index, page) + entry % PAGE_ENTRIES * SIZE + column[None, :]
            key = tl.load(stored, mask=(entry < whole) & (column < SIZE)[None, :], other=0)
            products = tl.dot(from_stored(key, query.dtype), query, input_precision="ieee")
            by_head = tl.reshape(tl.maximum(products, 0.0) * factor, (BLOCK_N, BLOCK_T, BLOCK_HEADS))
            tl.store(scores + entry, tl.sum(by_head, 2), mask=mine & (entry < whole))


def pool_keys(
    keys: Tensor,
    tokens: Tokens,
    round_: Round,
    rotary: Rotary,
    entry_tokens: int,
    state: StateLayer,
    index: KVLayer,
) -> None:
    assert rotary.k_norm is not None
    (programs, chunks), size = chunk_grid(round_), index.head_size
    _pool_keys[(programs,)](
        keys, tokens.kv_pages, round_.segments, chunks, state.pool.view(torch.float32), state.ssm_index,
        rotary.table, *rotary.k_norm, index.values, *mrope_operands(tokens), keys.stride(0),
        round_.segments.stride(0), entry_tokens, index.page_tokens, size,
        rotary.table.shape[1], block_size(size),
        block_size(blocks(CHUNK_TOKENS, entry_tokens)),
    )  # fmt: skip


def select_entries(
    query: Tensor,
    tokens: Tokens,
    sequences: Sequences,
    index: KVLayer,
    max_entries: int,
    out: SelectedTokens,
    scratch: Scratch,
    weights: Tensor | None = None,
) -> None:
    (rows, heads, size), stride = query.shape, blocks(max(max_entries, 1), 16) * 16
    at_once, padded_size = max(_MOST_SCORES // stride, 1), max(block_size(size), 16)
    side = min(_TILE_BYTES // (padded_size * query.itemsize), 64)  # the keys in a tile, and the queries
    # Decoding rows share no keys, so each is a tile of its own.
    decoding = range(sequences.decoding), max(block_size(heads), 16), 1
    prompts = range(sequences.decoding, rows), block_size(heads), max(side // block_size(heads), 1)
    with scratch.scope():
        scores = scratch.take(torch.float32, min(rows, at_once), stride)
        for own, padded_heads, tile_rows in (decoding, prompts):
            for first in own[::at_once]:
                part = range(first, min(first + at_once, own.stop))
                tiles = blocks(len(part), tile_rows)
                splits = min(max(_SCORE_PROGRAMS // tiles, 1), _MAX_SPLITS, blocks(stride, side))
                _score[(tiles, splits)](
                    query, index.values, scores, *sequences, len(sequences.lengths), part.start, part.stop,
                    weights, 0 if weights is None else weights.stride(0), query.stride(0), stride,
                    out.most_chosen, out.entry_tokens, index.page_tokens, heads, size, padded_size,
                    padded_heads, tile_rows, side,
                )  # fmt: skip
                choose_entries(scores, tokens, part, out)
