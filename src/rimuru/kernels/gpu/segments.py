"""Device functions that the kernels of recurrent layers share."""

import triton
import triton.language as tl

from rimuru.kernels.recurrent_operands import Segment

_ROW = tl.constexpr(Segment.ROW.value)
_START = tl.constexpr(Segment.START.value)
_COUNT = tl.constexpr(Segment.COUNT.value)
_POSITION = tl.constexpr(Segment.POSITION.value)
_PAGES = tl.constexpr(Segment.PAGES.value)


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
def read_pages(entry: tl.tensor, page_indices: tl.tensor) -> tl.tensor:
    return tl.load(entry + _PAGES + page_indices)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # Steps are often tiny, and `1 + small` would round most of their digits away.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
