"""Walks through a round of a recurrent layer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rimuru.kernels.recurrent_operands import Round, Segment
from rimuru.memory.geometry import PAGE_UNIT


def live_segments(
    round_: Round, pool: Tensor, index: int, dtype: torch.dtype, *shape: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each live segment's rows in the batch and in the round, and its page, zeroed if it is new.

    A tentative segment gets a copy of its page.
    """
    columns = [*range(Segment.PAGES), Segment.PAGES + index]
    for row, start, count, position, tentative, address in round_.segments[:, columns].tolist():
        if count:
            page = pool[address * PAGE_UNIT :][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            page = page.clone() if tentative else page
            yield slice(row, row + count), slice(start, start + count), page if position else page.zero_()
