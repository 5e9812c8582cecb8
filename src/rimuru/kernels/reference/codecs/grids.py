"""The reference for `rimuru.quant.codecs.grids`."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rimuru.kernels.matrices import CodecReference, Matrix
from rimuru.kernels.reference.codecs.blocks import by_group, cut_supers, widened, write_rows
from rimuru.kernels.reference.codecs.grid_points import grid_points
from rimuru.quant.codecs.blocks import SPAN
from rimuru.quant.codecs.grids import Grid


class Spans(NamedTuple):
    """Some rows of whole superblocks on the host, each array [rows, bytes]."""

    indices: np.ndarray
    signs: np.ndarray
    supers: np.ndarray
    extras: np.ndarray | None = None


class GridReference(CodecReference):
    def __init__(self, format: Grid) -> None:
        self._format = format

    @cached_property
    def _grid(self) -> Tensor:
        return torch.from_numpy(grid_points(self._format.code).reshape(1, -1))

    def decode(self, matrix: Matrix) -> Tensor:
        format, layout, codes = self._format, matrix.layout, matrix.part("codes")
        spans, entries = format.padded(layout.columns) // SPAN, SPAN // format.entry

        def fields(words: Tensor, bits: int, count: int) -> Tensor:
            shifts = torch.arange(count, dtype=torch.int32, device=words.device) * bits
            return words[..., None] >> shifts & (1 << bits) - 1

        words = codes[:, spans * entries :].contiguous().view(torch.int32)
        extras = words >> 28 & 15
        if format.extra_bytes:
            stored = matrix.part("extras")
            extras = stored | extras << 8 if format.parity else stored.view(torch.int16).int()
        indices = codes[:, : spans * entries] | fields(extras >> 8, format.high_bits, entries).flatten(1) << 8
        if format.parity:
            seven = fields(fields(words, 7, 4), 1, 7)
            negative = torch.cat([seven, seven.sum(-1, keepdim=True, dtype=torch.int32) & 1], dim=-1)
        else:
            negative = fields(words, 1, SPAN)
        scales = (2 * fields(extras, 4, SPAN // format.group).flatten(1) + 1) * format.unit
        scales = scales * by_group(matrix.part("supers"), layout)
        values = matrix.part("grid").view(-1, format.entry)[indices].view(layout.rows, -1, format.group)
        return ((values * scales[..., None]).flatten(1) * (1 - 2 * negative.flatten(1)))[:, : layout.columns]

    def write_shared(self, matrix: Matrix) -> None:
        matrix.part("grid").copy_(self._grid)

    def scale_random(self, matrix: Matrix, exponent: int) -> None:
        self.write_shared(matrix)
        matrix.part("supers").fill_(2.0**exponent / (16 * self._format.unit * self._grid.float().mean()))
        if self._format.extra_bytes:  # the indices' high bits must be random too
            extras = matrix.part("extras")
            extras.copy_(matrix.part("codes")[:, -extras.shape[1] :])

    def write(self, matrix: Matrix, first_row: int, rows: Spans, first_column: int) -> None:
        format, layout = self._format, matrix.layout

        def cut(octets: np.ndarray, size: int) -> np.ndarray:
            taken = octets[:, first_column // SPAN * size : (first_column + layout.columns) // SPAN * size]
            return widened(taken, format.padded(layout.columns) // SPAN * size)

        codes = np.hstack([cut(rows.indices, SPAN // format.entry), cut(rows.signs, 4)])
        extras = {} if rows.extras is None else {"extras": cut(rows.extras, format.extra_bytes)}
        supers = cut_supers(rows.supers, layout, first_column, 2)
        write_rows(matrix, first_row, codes=codes, supers=supers, **extras)
        if first_row == 0:
            self.write_shared(matrix)
