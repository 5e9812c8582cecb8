"""Causal attention over KV pages. A tile's rows are query heads that share one KV head.

Scores are kept in base 2. Every load that may pass a sequence's end is masked, because the rest of its
last page holds whatever the page's previous owner left, NaN included.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.kv_types import from_stored
from rimuru.kernels.gpu.overlap import admit_next, await_earlier, overlapped, prefetch_each, wait_then_admit
from rimuru.kernels.gpu.tiles import SHORT_KERNEL_REGISTERS, paged_decode_tile, prefill_tile
from rimuru.kernels.operands import KVLayer, Sequences
from rimuru.kernels.scratch import Scratch

_LOG2_E = tl.constexpr(math.log2(math.e))
_FETCHED_BITS = tl.constexpr(512)  # what one prefetch brings
_MAX_SPLITS = 32
_DECODE_PROGRAMS = 1024  # contexts are split until there are about this many programs
_PAGED_PROGRAMS, _MAX_PAGED_SPLITS = 512, 64  # the same where a context may be of any length
_MERGED_COLUMNS = 32  # by one warp


@triton.jit
def start_softmax(
    sinks: tl.tensor, head: tl.tensor, counted: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tuple:
    """Weighted values, top score and total share of rows that have seen only their sinks, if `counted`."""
    top, total = tl.full(head.shape, -float("inf"), tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        top = tl.where(counted, tl.load(sinks + head) * _LOG2_E, top)
        total = tl.where(counted, 1.0, total)
    return tl.zeros((head.shape[0], BLOCK_SIZE), tl.float32), top, total


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, value: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """One block of an online softmax."""
    weighted, top, total = state
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    shares = tl.exp2(scores * scale - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    total = total * shrink + tl.sum(shares, 1)
    weighted = tl.dot(shares.to(value.dtype), value, weighted * shrink[:, None], input_precision="ieee")
    return weighted, new_top, total


@triton.jit
def _accumulate(
    state: tl.tuple,
    query: tl.tensor,
    last_visible: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    AT_EDGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Online softmax over positions [first, end). Unless AT_EDGE, they are whole blocks that all rows see."""
    column = tl.arange(0, query.shape[1])[None, :]
    for start in range(first, end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        inside = column < SIZE
        if AT_EDGE:
            page = tl.load(pages + position // PAGE_TOKENS, mask=position < end, other=0)
            inside &= (position < end)[:, None]
        else:
            page = tl.load(pages + position // PAGE_TOKENS)
        entries = (page_pointer(keys, page) + position % PAGE_TOKENS * SIZE)[:, None] + column
        key = from_stored(tl.load(entries, mask=inside, other=0), query.dtype)
        value = from_stored(
            tl.load(entries + KV_HEADS * PAGE_TOKENS * SIZE, mask=inside, other=0), query.dtype
        )
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if AT_EDGE:
            scores = tl.where(position[None, :] <= last_visible[:, None], scores, -float("inf"))
        state = absorb(state, scores, value, scale)
    return state


@triton.jit(do_not_specialize=["decoding", "count"])
def _prefill(
    queries: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    decoding: tl.tensor,
    count: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    # Sequence s owns the tiles from `row_starts[s] * GROUP // BLOCK_M + s` on, counting both from the first
    # prompt, so no list of tiles is needed. The last tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence, above = decoding, count
    while above - sequence > 1:
        middle = (sequence + above) // 2
        reached = (tl.load(row_starts + middle) - decoding) * GROUP // BLOCK_M + middle - decoding <= tile
        sequence = tl.where(reached, middle, sequence)
        above = tl.where(reached, above, middle)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    length = tl.load(lengths + sequence)
    offset = (tile - (first_row - decoding) * GROUP // BLOCK_M - (sequence - decoding)) * BLOCK_M
    if offset >= rows * GROUP:
        return

    entry = offset + tl.arange(0, BLOCK_M)
    token = tl.minimum(entry // GROUP, rows - 1)
    row = (first_row + token).to(tl.int64)[:, None]
    column = tl.arange(0, BLOCK_SIZE)[None, :]
    head = kv_head * GROUP + entry % GROUP
    in_row = head[:, None] * SIZE + column
    query = tl.load(queries + row * QUERY_STRIDE + in_row, mask=column < SIZE, other=0.0)

    earlier = length - rows
    edge = (earlier + offset // GROUP + 1) // BLOCK_N * BLOCK_N
    end = tl.minimum(earlier + (offset + BLOCK_M - 1) // GROUP + 1, length)
    keys = pool + kv_head * PAGE_TOKENS * SIZE
    pages += tl.load(page_starts + sequence)
    seen = earlier + token
    state = start_softmax(sinks, head, True, BLOCK_SIZE)
    state = _accumulate(
        state, query, seen, keys, pages, 0, edge, scale, False, KV_HEADS, SIZE, PAGE_TOKENS, BLOCK_N
    )
    weighted, _, total = _accumulate(
        state, query, seen, keys, pages, edge, end, scale, True, KV_HEADS, SIZE, PAGE_TOKENS, BLOCK_N
    )
    stored = (entry < rows * GROUP)[:, None] & (column < SIZE)
    tl.store(out + row * (KV_HEADS * GROUP * SIZE) + in_row, weighted / total[:, None], mask=stored)


@triton.jit
def _split_length(length: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, splits * BLOCK_N), 1) * BLOCK_N


@triton.jit
def _prefetch_block(
    keys: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    STEP: tl.constexpr = min(_FETCHED_BITS // keys.dtype.element_ty.primitive_bitwidth, BLOCK_SIZE)
    position = tl.minimum(first + tl.arange(0, BLOCK_N), end - 1)
    rows = page_pointer(keys, tl.load(pages + position // PAGE_TOKENS)) + position % PAGE_TOKENS * SIZE
    entries = rows[:, None] + tl.minimum(tl.arange(0, BLOCK_SIZE // STEP) * STEP, SIZE - 1)[None, :]
    prefetch_each(entries)
    prefetch_each(entries + KV_HEADS * PAGE_TOKENS * SIZE)


@overlapped
@triton.jit
def _decode(
    queries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    pool: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + sequence)
    pages += tl.load(page_starts + sequence)
    member = tl.arange(0, BLOCK_M)
    head = kv_head * GROUP + member
    column = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (member < GROUP)[:, None] & (column < SIZE)
    row = queries + sequence.to(tl.int64) * QUERY_STRIDE
    share = _split_length(length, splits, BLOCK_N)
    first = split * share
    if first >= length:
        if split == 0:
            await_earlier()
        return

    end = tl.minimum(first + share, length)
    seen = tl.zeros((BLOCK_M,), tl.int32) + end - 1
    keys = pool + kv_head * PAGE_TOKENS * SIZE
    _prefetch_block(keys, pages, first, end, KV_HEADS, SIZE, PAGE_TOKENS, BLOCK_SIZE, BLOCK_N)
    wait_then_admit()
    query = tl.load(row + head[:, None] * SIZE + column, mask=inside, other=0.0)
    state = start_softmax(sinks, kv_head * GROUP + member % GROUP, split == 0, BLOCK_SIZE)
    weighted, top, total = _accumulate(
        state, query, seen, keys, pages, first, end, scale, True, KV_HEADS, SIZE, PAGE_TOKENS, BLOCK_N
    )
    result = weighted / total[:, None]
    part = (sequence.to(tl.int64) * (KV_HEADS * GROUP) + head) * splits + split
    if splits == 1:
        tl.store(out + part[:, None] * SIZE + column, result, mask=inside)
    else:
        tl.store(partials + part[:, None] * SIZE + column, result, mask=inside)
        tl.store(log_totals + part, top + tl.log2(total), mask=member < GROUP)


@overlapped
@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """A program takes some columns of one head."""
    admit_next()
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    column = tl.program_id(2) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    written = split < splits
    if lengths is not None:  # without them, every split is written
        length = tl.load(lengths + tl.program_id(0))
        written = split * _split_length(length, splits, BLOCK_N) < length
    part = head * splits + split
    await_earlier()
    log_total = tl.load(log_totals + part, mask=written, other=-1e30)
    partial = tl.load(partials + part * SIZE + column, mask=written & (column < SIZE), other=0.0)
    share = tl.exp2(log_total - tl.max(log_total, 0, keep_dims=True))
    merged = tl.sum(partial * share, 0, keep_dims=True) / tl.sum(share, 0, keep_dims=True)
    tl.store(out + head * SIZE + column, merged, mask=column < SIZE)


def split_count(programs: int) -> int:
    """Into how many parts to cut each context, where that many programs would take them whole."""
    return min(max(_DECODE_PROGRAMS // programs, 1), _MAX_SPLITS)


def merge_splits(
    partials: Tensor, log_totals: Tensor, out: Tensor, lengths: Tensor | None = None, unit: int = 0
) -> None:
    """`partials` is [row, head, split, head size]. With `lengths`, only those are read that `_decode` wrote,
    in blocks of `unit` tokens."""
    rows, heads, splits, size = partials.shape
    columns, most_splits = min(_MERGED_COLUMNS, block_size(size)), max(block_size(splits), _MAX_SPLITS)
    _merge[(rows, heads, blocks(size, columns))](
        partials, log_totals, out, lengths, splits, size, columns, unit, most_splits, num_warps=1,
        maxnreg=SHORT_KERNEL_REGISTERS,
    )  # fmt: skip


def attend(
    query: Tensor,
    sequences: Sequences,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
    sinks: Tensor | None = None,
) -> None:
    rows, heads, size = query.shape
    row_starts, lengths, page_starts, pages, decoding = sequences
    group, padded_size = heads // kv.num_kv_heads, max(block_size(size), 16)
    scale *= math.log2(math.e)
    shape = (query.stride(0), group, kv.num_kv_heads, size, kv.page_tokens, padded_size)

    if decoding:
        tile = paged_decode_tile(group, padded_size, query.dtype)
        splits = min(max(_PAGED_PROGRAMS // (decoding * kv.num_kv_heads), 1), _MAX_PAGED_SPLITS)
        parts = decoding * heads * splits if splits > 1 else 1
        with scratch.scope():
            partials, log_totals = (
                scratch.take(torch.float32, parts, size),
                scratch.take(torch.float32, parts),
            )
            _decode[(decoding, kv.num_kv_heads, splits)](
                query, out, partials, log_totals, kv.values, lengths, page_starts, pages, scale, sinks,
                *shape, tile.m, tile.n, **tile.options,
            )  # fmt: skip
            if splits > 1:
                merge_splits(partials.view(decoding, heads, splits, size), log_totals, out, lengths, tile.n)

    if prompts := len(lengths) - decoding:
        tile = prefill_tile(padded_size, query.dtype)
        tiles = blocks((rows - decoding) * group, tile.m) + prompts
        _prefill[(tiles * kv.num_kv_heads,)](
            query, out, kv.values, row_starts, lengths, page_starts, pages, scale, sinks, decoding,
            len(lengths), *shape, tile.m, tile.n, **tile.options,
        )  # fmt: skip
