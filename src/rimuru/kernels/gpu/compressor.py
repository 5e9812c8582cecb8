"""Compresses runs of tokens into entries. Only the program of an entry's last token has work."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.compressed_operands import Compression, Ring
from rimuru.kernels.gpu.common import block_size, page_pointer
from rimuru.kernels.gpu.kv_types import to_stored
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.gpu.pair_rope import normed, rotated
from rimuru.kernels.gpu.rings import find_rows, find_token, ring_operands
from rimuru.kernels.operands import KVLayer, Tokens
from rimuru.kernels.recurrent_operands import Round

_MEMBERS_AT_ONCE = 8


@overlapped
@triton.jit(do_not_specialize=["count", "page_index", "segment_stride"])
def _compress(
    rows: tl.tensor,
    segments: tl.tensor,
    count: tl.tensor,
    ring: tl.tensor,
    page_index: tl.tensor,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    segment_stride: tl.tensor,
    kv_pages: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    PAGE_ENTRIES: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr,
    SERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    take_turn()
    row, position, page, token, later = find_token(
        segments, count, page_index, tl.program_id(0), segment_stride
    )
    if (later < 0) | ((position + token + 1) % ENTRY_TOKENS != 0):
        return
    MEMBERS: tl.constexpr = SERIES * ENTRY_TOKENS
    column = tl.arange(0, BLOCK_SIZE)[None, :]
    # A softmax for each column, kept apart by lane until the end. An absent member's gate is the least.
    top = tl.full((BLOCK_T, BLOCK_SIZE), -1e30, tl.float32)
    total, weighted = tl.zeros(top.shape, tl.float32), tl.zeros(top.shape, tl.float32)
    for first in range(0, MEMBERS, BLOCK_T):
        member = first + tl.arange(0, BLOCK_T)[:, None]
        own, place = token - (MEMBERS - 1) + member, member // ENTRY_TOKENS * SIZE + column
        source = find_rows(rows + row * STRIDE, page_pointer(ring, page), position, own, STRIDE, SLOTS, WIDTH)
        exists = (member < MEMBERS) & (position + own >= 0) & (column < SIZE)
        value = tl.load(source + place, mask=exists, other=0.0).to(tl.float32)
        gate = tl.load(source + SERIES * SIZE + place, mask=exists, other=0.0).to(tl.float32)
        gate += tl.load(bias + member % ENTRY_TOKENS * (SERIES * SIZE) + place, mask=exists, other=-1e30)
        new_top = tl.maximum(top, gate)
        share, shrink = tl.exp(gate - new_top), tl.exp(top - new_top)
        top, total, weighted = new_top, total * shrink + share, weighted * shrink + share * value
    shrink = tl.exp(top - tl.max(top, 0)[None, :])
    mean = (tl.sum(weighted * shrink, 0) / tl.sum(total * shrink, 0))[None, :]
    entry, kv_page = (position + token) // ENTRY_TOKENS, tl.load(kv_pages + row + token)
    mean = rotated(normed(mean, eps, gain, SIZE), entry * ENTRY_TOKENS, frequencies, SIZE, PAIRS)
    target = page_pointer(out, kv_page) + entry % PAGE_ENTRIES * SIZE + column
    tl.store(target, to_stored(mean, out.dtype.element_ty), mask=(column < SIZE) & (kv_page >= 0))


def compress(
    rows: Tensor, tokens: Tokens, round_: Round, ring: Ring, rule: Compression, out: KVLayer
) -> None:
    (length, width), size = rule.bias.shape, out.head_size
    _compress[(round_.tokens,)](
        *ring_operands(rows, round_, ring), tokens.kv_pages, rule.bias, *rule.norm, rule.frequencies,
        out.values, out.page_tokens, length, width // size, size, len(rule.frequencies), block_size(size),
        _MEMBERS_AT_ONCE, num_warps=8 if size > 128 else 4,
    )  # fmt: skip
