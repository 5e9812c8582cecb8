"""Rings of a request's latest rows. In the kernels that use them, a program takes one token of a round."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.compressed_operands import Ring
from rimuru.kernels.gpu.common import block_size, page_pointer
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.gpu.segments import read_position, read_segment
from rimuru.kernels.recurrent_operands import Round


@triton.jit
def find_token(
    segments: tl.tensor, count: tl.tensor, page_index: tl.tensor, index: tl.tensor, segment_stride: tl.tensor
) -> tl.tuple:
    """Of the round's token at `index`: its segment's row, position and page, its number in that segment, and
    how many follow it there, which is negative on padding. The table has `count` segments, padding last.
    """
    segment, above = tl.zeros((), tl.int32), count
    while above - segment > 1:
        middle = (segment + above) // 2
        _, middle_start, middle_tokens, _, _ = read_segment(segments + middle * segment_stride, page_index)
        reached = (middle_start <= index) & (middle_tokens > 0)
        segment = tl.where(reached, middle, segment)
        above = tl.where(reached, above, middle)
    row, start, tokens, _, page = read_segment(segments + segment * segment_stride, page_index)
    token = index - start.to(tl.int32)
    return row, read_position(segments + segment * segment_stride), page, token, tokens - 1 - token


@triton.jit
def find_rows(
    fresh: tl.tensor,
    kept: tl.tensor,
    position: tl.tensor,
    token: tl.tensor,
    STRIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Tokens before the segment have negative numbers, and lie in the ring."""
    return tl.where(token < 0, kept + (position + token) % SLOTS * WIDTH, fresh + token * STRIDE)


@overlapped
@triton.jit(do_not_specialize=["count", "page_index", "segment_stride"])
def _remember_rows(
    rows: tl.tensor,
    segments: tl.tensor,
    count: tl.tensor,
    ring: tl.tensor,
    page_index: tl.tensor,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    segment_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, position, page, token, later = find_token(
        segments, count, page_index, tl.program_id(0), segment_stride
    )
    column = tl.arange(0, BLOCK)
    kept = (later >= 0) & (later < SLOTS) & (column < WIDTH)
    values = tl.load(rows + (row + token) * STRIDE + column, mask=kept)
    tl.store(page_pointer(ring, page) + (position + token) % SLOTS * WIDTH + column, values, mask=kept)


def ring_operands(rows: Tensor, round_: Round, ring: Ring) -> tuple[Tensor | int, ...]:
    """The arguments with which each such kernel begins."""
    return rows, round_.segments, len(round_.segments), *ring, rows.stride(0), round_.segments.stride(0)


def remember(rows: Tensor, round_: Round, ring: Ring) -> None:
    _remember_rows[(round_.tokens,)](*ring_operands(rows, round_, ring), block_size(ring.width))
