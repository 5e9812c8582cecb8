"""A prompt's attention to keys and values that have been expanded from latents, a run of tokens at a time.

A key is multiplied in up to three parts, each a power of two wide: its start, its rest, and the shared tail.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.attention import absorb
from rimuru.kernels.gpu.common import block_size, blocks
from rimuru.kernels.gpu.latents import load_rotated
from rimuru.kernels.gpu.tiles import Tile
from rimuru.kernels.latent_operands import Expanded, Tails


def _tile(dtype: torch.dtype) -> Tile:
    return Tile(32, 16, 0, 4, 1) if dtype == torch.float32 else Tile(64, 32, 0, 4, 2)


@triton.jit
def _load_columns(rows: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, mask=column < END, other=0.0)


@triton.jit(do_not_specialize=["rows", "earlier", "first", "count", "positions"])
def _attend_expanded(
    queries: tl.tensor,
    keys: tl.tensor,
    tails: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    earlier: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    TAIL_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_START: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    # The last tiles see the most keys, so they start first.
    top_row, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M, tl.program_id(1)
    end = tl.minimum(earlier + top_row + BLOCK_M - first, count)
    if end <= 0:
        return
    wanted = top_row + tl.arange(0, BLOCK_M)
    row = tl.minimum(wanted, rows - 1)
    source = (queries + row.to(tl.int64) * QUERY_STRIDE + head * (KEY + TAIL))[:, None]
    query = _load_columns(source, 0, KEY, BLOCK_START)
    if KEY > BLOCK_START:
        query_rest = _load_columns(source, BLOCK_START, KEY, BLOCK_REST)
    if TAIL > 0:
        within = tl.arange(0, BLOCK_TAIL)[None, :]
        position = tl.minimum(earlier + row, positions - 1)  # the warm-up's prompt may outrun the table
        query_tail = load_rotated(source + KEY, table, position[:, None], within, TAIL, INTERLEAVED)
        query_tail = query_tail.to(query.dtype)

    own, column = row.to(tl.int64) * HEADS + head, tl.arange(0, BLOCK_VALUE)[None, :]
    target = out + own[:, None] * VALUE + column
    state = (
        tl.load(target, mask=(column < VALUE) & (first > 0), other=0.0).to(tl.float32),
        tl.load(log_totals + own, mask=first > 0, other=-float("inf")),
        tl.full((BLOCK_M,), 1.0, tl.float32),
    )
    last_visible = tl.minimum(earlier + row - first, count - 1)[:, None]
    edge = tl.minimum(tl.maximum(earlier + top_row + 1 - first, 0), count) // BLOCK_N * BLOCK_N
    for at_edge in tl.static_range(2):  # before the edge, all rows see whole blocks
        for start in range(edge if at_edge else 0, end if at_edge else edge, BLOCK_N):
            slot = start + tl.arange(0, BLOCK_N)
            token = (tl.minimum(slot, count - 1) if at_edge else slot)[:, None]
            key = keys + (token * HEADS + head) * KEY
            scores = tl.dot(query, tl.trans(_load_columns(key, 0, KEY, BLOCK_START)), input_precision="ieee")
            if KEY > BLOCK_START:
                rest = _load_columns(key, BLOCK_START, KEY, BLOCK_REST)
                scores = tl.dot(query_rest, tl.trans(rest), scores, input_precision="ieee")
            if TAIL > 0:
                tail = _load_columns(tails + token * TAIL_STRIDE, 0, TAIL, BLOCK_TAIL)
                scores = tl.dot(query_tail, tl.trans(tail), scores, input_precision="ieee")
            if at_edge:
                scores = tl.where(slot[None, :] <= last_visible, scores, -float("inf"))
            value = _load_columns(values + (token * HEADS + head) * VALUE, 0, VALUE, BLOCK_VALUE)
            state = absorb(state, scores, value, scale)
    weighted, top, total = state
    tl.store(target, weighted / total[:, None], mask=(wanted < rows)[:, None] & (column < VALUE))
    tl.store(log_totals + own, top + tl.log2(total), mask=wanted < rows)


def attend_expanded(
    query: Tensor, earlier: int, run: Expanded, tails: Tails, scale: float, out: Tensor, log_totals: Tensor
) -> None:
    (rows, heads, value), key = out.shape, run.keys.shape[2]
    tile, start = _tile(out.dtype), max(block_size(key + 1) // 2, 16)
    rest, tail, padded_value = (block_size(max(size, 16)) for size in (key - start, tails.size, value))
    _attend_expanded[(blocks(rows, tile.m), heads)](
        query, run.keys, run.tails, run.values, out, log_totals, tails.table, rows, earlier, run.first,
        len(run.keys), scale * math.log2(math.e), len(tails.table), query.stride(0), run.tails.stride(0),
        heads, key, tails.size, value, tails.interleaved, start, rest, tail, padded_value, tile.m, tile.n,
        **tile.options,
    )  # fmt: skip
