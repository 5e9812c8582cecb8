"""The keys of an indexer that pools them under learned gates."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, page_pointer
from rimuru.kernels.gpu.kv_types import to_stored
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.gpu.segments import (
    chunk_end,
    chunk_grid,
    find_chunk,
    load_rows,
    read_position,
    read_segment,
    writes_state,
)
from rimuru.kernels.index_operands import KeyGates
from rimuru.kernels.operands import KVLayer, Tokens
from rimuru.kernels.recurrent_operands import Round, StateLayer


@overlapped
@triton.jit(do_not_specialize=["page_index"])
def _pool_gated_keys(
    projected: tl.tensor,
    kv_pages: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    states: tl.tensor,
    page_index: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    norm_bias: tl.tensor,
    biases: tl.tensor,
    index: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    MEMBERS: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    take_turn()
    segment, first = find_chunk(segments, chunks, ENTRY)
    row, _, count, resumed, page = read_segment(segment, page_index)
    if first >= count:
        return
    position, end = read_position(segment), chunk_end(chunks, first, count)
    member, column = tl.arange(0, BLOCK_MEMBERS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (member < MEMBERS) & (column < SIZE)
    new, old = (
        projected + row * STRIDE + column,
        page_pointer(states, page) + (MEMBERS - 1) * 2 * SIZE + column,
    )

    # Only a segment's first chunk reads the state, so that one may overwrite it.
    back = member + (1 - MEMBERS)
    kept = inside & (back < 0) & (first == 0) & writes_state(segment)
    latest_keys = load_rows(new, old, count + back, kept, resumed, STRIDE, 2 * SIZE)
    latest_logits = load_rows(new + SIZE, old + SIZE, count + back, kept, resumed, STRIDE, 2 * SIZE)

    for last in range(first + MEMBERS - 1 - (position + first) % MEMBERS, end, MEMBERS):
        keys = load_rows(new, old, last + back, inside, resumed, STRIDE, 2 * SIZE).to(tl.float32)
        logits = load_rows(new + SIZE, old + SIZE, last + back, inside, resumed, STRIDE, 2 * SIZE).to(
            tl.float32
        )
        keys = tl.where(inside, keys - tl.sum(keys, 1)[:, None] / SIZE, 0.0)
        keys *= tl.rsqrt(tl.sum(keys * keys, 1)[:, None] / SIZE + eps)
        logits += tl.load(biases + member * SIZE + column, mask=inside, other=0.0)
        logits = tl.where(member < MEMBERS, logits, -float("inf"))
        shares = tl.exp(logits - tl.max(logits, 0)[None, :])
        pooled = (tl.sum(shares * keys, 0) / tl.sum(shares, 0))[None, :]
        pooled = pooled * tl.load(gain + column, mask=column < SIZE) + tl.load(
            norm_bias + column, mask=column < SIZE
        )
        kv_page = tl.load(kv_pages + row + last)
        target = page_pointer(index, kv_page) + (position + last) // MEMBERS % PAGE_ENTRIES * SIZE + column
        tl.store(target, to_stored(pooled, index.dtype.element_ty), mask=(column < SIZE) & (kv_page >= 0))

    tl.debug_barrier()
    tl.store(old + back * 2 * SIZE, latest_keys, mask=kept)
    tl.store(old + back * 2 * SIZE + SIZE, latest_logits, mask=kept)


def pool_gated_keys(
    projected: Tensor, tokens: Tokens, round_: Round, gates: KeyGates, state: StateLayer, index: KVLayer
) -> None:
    (programs, chunks), (members, size) = chunk_grid(round_), gates.biases.shape
    _pool_gated_keys[(programs,)](
        projected, tokens.kv_pages, round_.segments, chunks, state.pool.view(projected.dtype),
        state.ssm_index, *gates.norm, gates.norm_bias, gates.biases, index.values, projected.stride(0),
        round_.segments.stride(0), members, index.page_tokens, size, block_size(members), block_size(size),
    )  # fmt: skip
