"""Rings of a request's latest rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rimuru.kernels.compressed_operands import Ring
from rimuru.kernels.recurrent_operands import Round, Segment
from rimuru.memory.geometry import PAGE_UNIT


def _segments(round_: Round, ring: Ring) -> Iterator[tuple[slice, int, Tensor]]:
    columns = [Segment.ROW, Segment.COUNT, Segment.POSITION, Segment.PAGES + ring.page_index]
    for row, count, position, address in round_.segments[:, columns].tolist():
        if count:
            page = ring.values[address * PAGE_UNIT // ring.values.itemsize :]
            yield slice(row, row + count), position, page.as_strided(ring[2:], (ring.width, 1))


def with_earlier(rows: Tensor, round_: Round, ring: Ring, reach: int) -> Iterator[tuple[slice, int, Tensor]]:
    """Each live segment's rows in the batch, its position, and its `rows` after those of `reach` earlier
    tokens. Positions below 0 have zeros.
    """
    for own, position, slots in _segments(round_, ring):
        earlier = torch.arange(position - reach, position, device=rows.device)
        kept = slots[earlier % ring.slots, : rows.shape[1]].where(earlier[:, None] >= 0, 0)
        yield own, position, torch.cat((kept, rows[own]))


def remember(rows: Tensor, round_: Round, ring: Ring) -> None:
    """Keeps the round's newest of `rows` [T, width]."""
    for own, position, slots in _segments(round_, ring):
        newest, end = rows[own][-ring.slots :], position + own.stop - own.start
        slots[torch.arange(end - len(newest), end, device=rows.device) % ring.slots] = newest
