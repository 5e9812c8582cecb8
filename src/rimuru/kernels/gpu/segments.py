"""Device functions that the kernels of recurrent layers share."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Round, Segment

CHUNK = tl.constexpr(CHUNK_TOKENS)
_ROW = tl.constexpr(Segment.ROW.value)
_START = tl.constexpr(Segment.START.value)
_COUNT = tl.constexpr(Segment.COUNT.value)
_POSITION = tl.constexpr(Segment.POSITION.value)
_TENTATIVE = tl.constexpr(Segment.TENTATIVE.value)
_PAGES = tl.constexpr(Segment.PAGES.value)


def chunk_grid(round_: Round) -> tuple[int, Tensor | None]:
    """The programs that take a chunk each, and their `chunks`. In a decode round each takes a segment."""
    if round_.packing is None:
        return len(round_.segments), None
    return len(round_.packing.chunks), round_.packing.chunks


@triton.jit
def find_chunk(segments: tl.tensor, chunks: tl.tensor, ENTRY: tl.constexpr) -> tl.tuple:
    """This program's row of the round's table, and its chunk's first token within that segment."""
    segment, first = tl.program_id(0), tl.zeros((), tl.int32)
    if chunks is not None:
        first = tl.load(chunks + 2 * segment + 1) * CHUNK
        segment = tl.load(chunks + 2 * segment)
    return segments + segment * ENTRY, first


@triton.jit
def chunk_end(chunks: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Where this program's tokens end. A decode round's segment may be a short prompt of several chunks."""
    return count if chunks is None else tl.minimum(first + CHUNK, count)


@triton.jit
def load_rows(
    new: tl.tensor,
    old: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    resumed: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Tokens before the segment have negative numbers, and `old` points just past their rows."""
    fresh = tl.load(new + token * STRIDE, mask=wanted & (token >= 0), other=0.0)
    kept = tl.load(old + token * CHANNELS, mask=wanted & (token < 0) & resumed, other=0.0)
    return tl.where(token >= 0, fresh, kept)


@triton.jit
def read_segment(entry: tl.tensor, page_index: tl.tensor) -> tl.tuple:
    """From a row of a round's table: row, start, count, whether there is a state to read, and the page."""
    return (
        tl.load(entry + _ROW).to(tl.int64),
        tl.load(entry + _START).to(tl.int64),
        tl.load(entry + _COUNT),
        tl.load(entry + _POSITION) > 0,
        tl.load(entry + _PAGES + page_index),
    )


@triton.jit
def read_position(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry + _POSITION)


@triton.jit
def writes_state(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry + _TENTATIVE) == 0


@triton.jit
def read_pages(entry: tl.tensor, page_indices: tl.tensor) -> tl.tensor:
    return tl.load(entry + _PAGES + page_indices)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # Steps are often tiny, and `1 + small` would round most of their digits away.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
