"""Latents on their way into KV pages, and out of them."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.kv_types import from_stored, to_stored
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.latent_operands import Tails
from rimuru.kernels.operands import KVLayer, Norm, Sequences, Tokens

_GATHERED_TOKENS = 4  # by a program


@triton.jit
def load_rotated(
    source: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    TAIL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Those columns of the tails at `source`, in float32. Columns beyond the tail are zero."""
    HALF: tl.constexpr = TAIL // 2
    if INTERLEAVED:
        is_low, pair, partner = column % 2 == 0, column // 2, column ^ 1
    else:
        is_low, pair, partner = column < HALF, column % HALF, (column + HALF) % TAIL
    angles, inside = table + position.to(tl.int64) * TAIL + pair, column < TAIL
    cos, sin = tl.load(angles, mask=inside, other=0.0), tl.load(angles + HALF, mask=inside, other=0.0)
    own = tl.load(source + column, mask=inside, other=0.0).to(tl.float32)
    other = tl.load(source + partner, mask=inside, other=0.0).to(tl.float32)
    return own * cos + tl.where(is_low, -other, other) * sin


@triton.jit
def _load_normed(
    source: tl.tensor, gain: tl.tensor, eps: tl.tensor, column: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    values = tl.load(source + column, mask=column < SIZE, other=0.0).to(tl.float32)
    gains = tl.load(gain + column, mask=column < SIZE, other=0.0)
    return values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * gains


@overlapped
@triton.jit
def _store_latents(
    projected: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    kv_pages: tl.tensor,
    query_gain: tl.tensor,
    query_eps: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    table: tl.tensor,
    pool: tl.tensor,
    STRIDE: tl.constexpr,
    QUERY: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    """A token's query, latent and tail have a program each, so that none waits for another's loads."""
    take_turn()
    token, part, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row = projected + token.to(tl.int64) * STRIDE
    position, page = tl.load(positions + token), tl.load(kv_pages + token)
    entry = page_pointer(pool, page) + position % PAGE_TOKENS * (RANK + TAIL)
    if part == 0:
        latent = to_stored(_load_normed(row + QUERY, gain, eps, column, RANK), pool.dtype.element_ty)
        tl.store(entry + column, latent, mask=(column < RANK) & (page >= 0))
    elif part == 1:
        if query_gain is not None:
            query = _load_normed(row, query_gain, query_eps, column, QUERY)
            tl.store(out + token.to(tl.int64) * QUERY + column, query, mask=column < QUERY)
    elif TAIL > 0:
        within = tl.arange(0, BLOCK_TAIL)
        tail = load_rotated(row + QUERY + RANK, table, position, within, TAIL, INTERLEAVED)
        tl.store(
            entry + RANK + within, to_stored(tail, pool.dtype.element_ty), mask=(within < TAIL) & (page >= 0)
        )


@triton.jit(do_not_specialize=["sequence", "first", "count"])
def _gather_latents(
    pool: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequence: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    position, column = first + row, tl.arange(0, BLOCK_SIZE)[None, :]
    held = position < tl.load(lengths + sequence)
    page = tl.load(pages + tl.load(page_starts + sequence) + position // PAGE_TOKENS, mask=held, other=0)
    source = page_pointer(pool, page) + position % PAGE_TOKENS * SIZE + column
    entries = from_stored(tl.load(source, mask=held & (column < SIZE), other=0), out.dtype.element_ty)
    tl.store(out + row * SIZE + column, entries, mask=(row < count) & (column < SIZE))


def store_latents(
    projected: Tensor,
    tokens: Tokens,
    query_norm: Norm | None,
    norm: Norm,
    tails: Tails,
    kv: KVLayer,
    out: Tensor,
) -> None:
    query, rank = projected.shape[1] - kv.head_size, kv.head_size - tails.size
    _store_latents[(len(projected), 3 if tails.size else 2)](
        projected, out, tokens.positions, tokens.kv_pages, *(query_norm or (None, 0.0)), *norm, tails.table,
        kv.values, projected.stride(0), query, rank, tails.size, tails.interleaved, kv.page_tokens,
        block_size(max(rank, query if query_norm else 1)), block_size(max(tails.size, 1)),
    )  # fmt: skip


def gather_latents(sequences: Sequences, sequence: int, first: int, kv: KVLayer, out: Tensor) -> None:
    _gather_latents[(blocks(len(out), _GATHERED_TOKENS),)](
        kv.values, out, sequences.lengths, sequences.page_starts, sequences.pages, sequence, first, len(out),
        kv.head_size, kv.page_tokens, block_size(kv.head_size), _GATHERED_TOKENS,
    )  # fmt: skip
