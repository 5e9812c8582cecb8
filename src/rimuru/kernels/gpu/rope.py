"""The per-head norms, RoPE and the KV write, in one pass over the fused projection."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks, page_pointer
from rimuru.kernels.gpu.kv_types import to_stored
from rimuru.kernels.gpu.overlap import admit_next, await_earlier, overlapped, prefetch
from rimuru.kernels.operands import KVLayer, Rotary, Tokens

_HEADS_AT_ONCE = 8


@triton.jit
def shifted(
    position: tl.tensor,
    offsets: tl.tensor,
    entry: tl.tensor,
    pair: tl.tensor,
    live: tl.tensor,
    AXIS_PAIRS: tl.constexpr,
) -> tl.tensor:
    """The position by which each pair turns. `entry` counts along two dimensions of any `Mrope.offsets`."""
    if offsets is not None:
        axis = pair % 3
        axis = tl.where(pair // 3 < tl.where(axis == 1, AXIS_PAIRS[0], AXIS_PAIRS[1]), axis, 0)
        position = tl.maximum(position + tl.load(offsets + entry * 3 + axis, mask=live, other=0), 0)
    return position


def mrope_operands(tokens: Tokens) -> tuple[Tensor | None, tuple[int, int]]:
    """`offsets` and `AXIS_PAIRS`, for `shifted`."""
    return (None, (0, 0)) if tokens.mrope is None else (tokens.mrope.offsets, tokens.mrope[1:])


@overlapped
@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    kv_pages: tl.tensor,
    table: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    factors: tl.tensor,
    pool: tl.tensor,
    offsets: tl.tensor,
    AXIS_PAIRS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    TABLED: tl.constexpr,
    SPREAD: tl.constexpr,
    V_NORM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    if q_gain is not None:
        prefetch(q_gain, SIZE)
        prefetch(k_gain, SIZE)
    admit_next()
    HALF: tl.constexpr = SIZE // 2
    token = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]  # queries, keys, values
    # A head is taken as pairs of columns. Those that RoPE leaves alone are paired too, and turn by zero.
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    in_half, turns = pair < HALF, pair < ROTATED // 2
    column, partner = pair, pair + HALF
    if ROTATED < SIZE and not SPREAD:
        column = pair + tl.where(turns, 0, ROTATED // 2)
        partner = pair + tl.where(turns, ROTATED // 2, HALF)
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    source = qkv + token.to(tl.int64) * STRIDE + head * SIZE
    position = tl.load(positions + token)
    page = tl.load(kv_pages + token)
    turned = shifted(position, offsets, 2 * token, pair, turns, AXIS_PAIRS)
    if TABLED:
        angles = table + turned.to(tl.int64) * ROTATED + pair
        cos = tl.load(angles, mask=turns, other=1.0)
        sin = tl.load(angles + ROTATED // 2, mask=turns, other=0.0)
    else:
        angle = turned.to(tl.float32) * tl.load(table + pair, mask=turns, other=0.0)
        cos, sin = tl.cos(angle), tl.sin(angle)
    await_earlier()
    raw_low = tl.load(source + column, mask=inside, other=0.0).to(tl.float32)
    raw_high = tl.load(source + partner, mask=inside, other=0.0).to(tl.float32)

    low, high = raw_low, raw_high
    if q_gain is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + eps)
        q_low, k_low = tl.load(q_gain + column, mask=in_half), tl.load(k_gain + column, mask=in_half)
        q_high = tl.load(q_gain + partner, mask=in_half)
        k_high = tl.load(k_gain + partner, mask=in_half)
        low *= factor * tl.where(is_query, q_low, k_low).to(tl.float32)
        high *= factor * tl.where(is_query, q_high, k_high).to(tl.float32)
        if V_NORM:
            raw_low, raw_high = raw_low * factor, raw_high * factor
    rotates = head < HEADS + KV_HEADS
    new_low = tl.where(rotates, low * cos - high * sin, raw_low)
    new_high = tl.where(rotates, high * cos + low * sin, raw_high)
    if factors is not None:
        by_head = tl.load(factors + head, mask=head < HEADS + 2 * KV_HEADS)
        new_low, new_high = new_low * by_head, new_high * by_head

    stays = is_query if pool is not None else inside if V_NORM else rotates
    tl.store(source + column, new_low, mask=inside & stays)
    tl.store(source + partner, new_high, mask=inside & stays)
    if pool is not None:
        target = page_pointer(pool, page) + ((head - HEADS) * PAGE_TOKENS + position % PAGE_TOKENS) * SIZE
        stored = inside & (head >= HEADS) & (page >= 0)
        tl.store(target + column, to_stored(new_low, pool.dtype.element_ty), mask=stored)
        tl.store(target + partner, to_stored(new_high, pool.dtype.element_ty), mask=stored)


def rope_and_store(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv: KVLayer) -> None:
    _launch(qkv, tokens, rotary, kv.num_kv_heads, kv.values, kv.page_tokens)


def rope(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv_heads: int) -> None:
    _launch(qkv, tokens, rotary, kv_heads, None, 0)


def _launch(
    qkv: Tensor, tokens: Tokens, rotary: Rotary, kv_heads: int, pool: Tensor | None, page_tokens: int
) -> None:
    count, heads, size = qkv.shape
    tabled = rotary.table.ndim == 2
    q_gain, eps = rotary.q_norm or (None, 0.0)
    k_gain, _ = rotary.k_norm or (None, 0.0)
    _rope_and_store[(count, blocks(heads, _HEADS_AT_ONCE))](
        qkv,
        tokens.positions,
        tokens.kv_pages,
        rotary.table,
        q_gain,
        k_gain,
        eps,
        rotary.factors,
        pool,
        *mrope_operands(tokens),
        STRIDE=qkv.stride(0),
        HEADS=heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        ROTATED=rotary.table.shape[1] if tabled else 2 * len(rotary.table),
        TABLED=tabled,
        SPREAD=rotary.spread,
        V_NORM=rotary.v_norm,
        PAGE_TOKENS=page_tokens,
        BLOCK_HEADS=_HEADS_AT_ONCE,
        BLOCK_HALF=block_size(size // 2),
        num_warps=2,
    )
