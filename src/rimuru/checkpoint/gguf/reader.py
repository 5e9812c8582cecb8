"""Copies weights from GGUF files into the caller's tensors, a few megabytes at a time."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields, replace
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from rimuru.checkpoint.gguf.header import GgufTensor
from rimuru.checkpoint.gguf.layout import PLAIN_TYPES, GgufLayout, Selection
from rimuru.checkpoint.gguf.ngrams import TABLE, TABLE_SCALE
from rimuru.checkpoint.gguf.pieces import expert_pieces
from rimuru.checkpoint.reading import PIECE_VALUES, OpenFiles, converted
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.native.repacking import write_ggml
from rimuru.kernels.reference.codecs import dequantised
from rimuru.models.config_values import MAX_HEAD_SIZE
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.formats import PLAIN, Format, MatrixLayout, PageLayout
from rimuru.quant.pieces import StoredPiece
from rimuru.quant.tables import StoredTable


class GgufWeights:
    """`Weights`. Reads share no position and no buffer, so threads need no lock."""

    def __init__(self, layout: GgufLayout) -> None:
        self._layout, self._tensors = layout, layout.tensors
        self.files = OpenFiles(tensor.path for tensor in layout.tensors.values())

    def dense_parts(self, name: str, dtype: str) -> tuple[MatrixLayout, ...]:
        if name not in self._layout.spec.piece_formats:
            return ()
        parts = tuple(
            MatrixLayout(format, sum(len(each.rows) for each in run), len(run[0].columns), dtype)
            for format, run in self._runs(name)
        )
        return parts if any(part.format.quantised for part in parts) else ()

    # The mode is per thread, and a target made under it can be written only under it.
    @torch.inference_mode()
    def read_dense(self, name: str, out: Tensor) -> None:
        selections = self._layout.dense(name)
        if selections[0].transposed:
            stack = torch.empty(out.shape, dtype=out.dtype, device="cpu").view(-1, *selections[0].shape[1:])
            self._read_values(selections, stack.flatten(0, 1))
            out.copy_(stack.mT.flatten(0, 1))
            return
        self._read_values(selections, out)
        if name.endswith(".decay_log"):  # stored as the rate itself: -exp(decay_log)
            out.copy_(out.double().neg_().log_())

    @torch.inference_mode()
    def read_parts(self, name: str, out: tuple[Matrix, ...]) -> None:
        for (_, run), matrix in zip(self._runs(name), out, strict=True):
            self._read_matrix(run, matrix)

    @torch.inference_mode()
    def read_expert(self, layer: int, expert: int, out: Expert) -> None:
        gate_up, down, *biases = self._layout.expert(layer, expert)
        self._read_expert_matrix(gate_up, out.gate_up)
        self._read_expert_matrix(down, out.down)
        for selections, bias in zip(biases, [bias for bias in out[2:] if bias is not None], strict=True):
            self._read_values(selections, bias)

    def expert_pieces(self, layer: int, expert: int, page: PageLayout) -> list[StoredPiece] | None:
        return expert_pieces(self._layout, layer, expert, page)

    def table(self, layer: int) -> StoredTable:
        table = self._tensors[TABLE]
        (rows, columns), scale = table.shape, self._factor(TABLE_SCALE, 0)
        return StoredTable(((table.path, table.start),), rows, columns, table.type.name, scale)

    def close(self) -> None:
        self.files.close()

    def _runs(self, name: str) -> list[tuple[Format, list[Selection]]]:
        return [(format, [*run]) for format, run in groupby(self._layout.dense(name), self._dense_format)]

    def _dense_format(self, selection: Selection) -> Format:
        """Blocks are moved whole. Columns that were permuted within them stay so, and the inputs follow.

        A rank whose columns the format cannot hold has their values, as a kernel would round them.
        """
        format, columns = self._layout.format(selection), selection.columns
        size = self._tensors[selection.tensor].type.block_values
        if _are_whole_blocks(columns, size):
            return format
        if _is_run(columns) and not format.cut_obstacle(
            selection.row_length, selection.row_length // len(columns)
        ):
            return format.sliced(len(columns))
        if _are_whole_blocks(np.sort(columns), size) and "ordered" in (
            field.name for field in fields(format)
        ):
            return replace(format, ordered=True)  # type: ignore[call-arg]
        return PLAIN

    def _read_matrix(self, selections: list[Selection], out: Matrix) -> None:
        if not out.layout.format.quantised:
            self._read_values(selections, out.values)
            return
        top = 0
        for selection in selections:
            kind, columns = self._tensors[selection.tensor].type, selection.columns
            if out.layout.format.ordered:
                out.order.copy_(torch.from_numpy(columns.argsort()))
                columns = np.sort(columns)
            wanted = columns // kind.block_values
            wanted = wanted[np.diff(wanted, prepend=-1) != 0]
            for blocks in self._pieces(selection):
                blocks = (
                    _taken(blocks.view(len(blocks), -1, kind.block_bytes), 1, wanted).flatten(1).contiguous()
                )
                write_ggml(
                    out, top, kind.name, blocks, int(columns[0] % kind.block_values), self._scale(selection)
                )
                top += len(blocks)

    def _read_expert_matrix(self, selections: list[Selection], out: Matrix) -> None:
        """Its rows and columns are runs. Every call of torch or NumPy would make threads wait for the GIL."""
        if not out.layout.format.quantised:
            self._read_values(selections, out.values)
            return
        top = 0
        for selection in selections:
            kind, rows, left = self._tensors[selection.tensor].type, selection.rows, int(selection.columns[0])
            step, scale = max(1, PIECE_VALUES // selection.row_length), self._scale(selection)
            for first in range(0, len(rows), step):
                blocks = self._stored_rows(selection, int(rows[first]), min(step, len(rows) - first))
                if selection.muted:
                    blocks[:, : kind.nbytes(left + selection.muted)] = 0
                write_ggml(out, top + first, kind.name, blocks, left, scale)
            top += len(rows)

    def _read_values(self, selections: list[Selection], out: Tensor) -> None:
        targets = out.detach().view(len(out), -1).split([len(each.rows) for each in selections])
        for selection, target in zip(selections, targets, strict=True):
            if self._lies_as_stored(selection, target):
                self._read_rows(selection, int(selection.rows[0]), target)
            else:
                top = 0
                for blocks in self._pieces(selection):
                    values = _taken(self._decoded(selection, blocks), 1, selection.columns)
                    # Converted on the host, so that the device needs no memory beyond the target.
                    target[top : (top := top + len(values))] = converted(values, out.dtype, selection.tensor)
            if selection.muted:
                target[:, : selection.muted] = 0

    def _lies_as_stored(self, selection: Selection, target: Tensor) -> bool:
        return (
            target.is_cpu
            and str(target.dtype) == f"torch.{PLAIN_TYPES.get(self._tensors[selection.tensor].type.name)}"
            and len(selection.columns) == selection.row_length
            and _is_run(selection.columns)
            and _is_run(selection.rows)
        )

    def _decoded(self, selection: Selection, blocks: Tensor) -> Tensor:
        if (kind := self._tensors[selection.tensor].type.name) in PLAIN_TYPES:
            return blocks.view(getattr(torch, PLAIN_TYPES[kind]))
        layout = MatrixLayout(self._layout.format(selection), len(blocks), selection.row_length, "float32")
        write_ggml(matrix := Matrix.empty(layout), 0, kind, blocks, 0, self._scale(selection))
        return dequantised(matrix)

    def _pieces(self, selection: Selection) -> Iterator[Tensor]:
        """The bytes of whole rows, in the selection's order. Rows that lie near each other take one read."""
        rows, step = selection.rows, max(1, PIECE_VALUES // selection.row_length)
        jumps = np.flatnonzero(abs(np.diff(rows)) > MAX_HEAD_SIZE) + 1
        for start, stop in pairwise((0, *jumps, len(rows))):
            for first in range(start, stop, step):
                wanted = rows[first : min(first + step, stop)]
                lowest = int(wanted.min())
                span = self._stored_rows(selection, lowest, int(wanted.max()) + 1 - lowest)
                yield _taken(span, 0, wanted - lowest)

    def _stored_rows(self, selection: Selection, first: int, count: int) -> Tensor:
        row_bytes = self._tensors[selection.tensor].type.nbytes(selection.row_length)
        rows = torch.empty(count, row_bytes, dtype=torch.uint8, device="cpu")
        self._read_rows(selection, first, rows)
        return rows

    def _read_rows(self, selection: Selection, first: int, out: Tensor) -> None:
        tensor = self._tensors[selection.tensor]
        offset = tensor.start + tensor.type.nbytes(first * selection.row_length)
        self.files.fill(tensor.path, offset, out, tensor.name)

    def _scale(self, selection: Selection) -> float:
        is_scaled = self._tensors[selection.tensor].type.name == "NVFP4"
        return self._factor(selection.scale, selection.expert) if is_scaled else 1.0

    def _factor(self, name: str, index: int) -> float:
        if (tensor := self._tensors.get(name)) is None:
            return 1.0
        out = torch.empty(1, dtype=torch.float32, device="cpu")
        self.files.fill(tensor.path, tensor.start + out.nbytes * index, out, tensor.name)
        return float(out)


def read_whole(tensor: GgufTensor) -> Tensor:
    """A small tensor's values."""
    kind, rows = tensor.type.name, math.prod(tensor.shape[:-1])
    blocks = torch.empty(rows, tensor.type.nbytes(tensor.shape[-1]), dtype=torch.uint8, device="cpu")
    with closing(OpenFiles([tensor.path])) as files:
        files.fill(tensor.path, tensor.start, blocks, tensor.name)
    if kind in PLAIN_TYPES:
        return blocks.view(getattr(torch, PLAIN_TYPES[kind])).view(tensor.shape)
    matrix = Matrix.empty(MatrixLayout(GGML_FORMATS[kind], rows, tensor.shape[-1], "float32"))
    write_ggml(matrix, 0, kind, blocks, 0, 1.0)
    return dequantised(matrix).view(tensor.shape)


def _is_run(indices: np.ndarray) -> bool:
    return bool((np.diff(indices) == 1).all())


def _are_whole_blocks(columns: np.ndarray, size: int) -> bool:
    if len(columns) % size:
        return False
    blocks = columns.reshape(-1, size)
    return bool((blocks == blocks[:, :1] // size * size + np.arange(size)).all())


def _taken(values: Tensor, dimension: int, indices: np.ndarray) -> Tensor:
    if _is_run(indices):
        return values.narrow(dimension, int(indices[0]), len(indices))
    return values.index_select(dimension, torch.from_numpy(indices))
