"""Copies weights from their files into the caller's tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from rimuru.checkpoint.reading import PIECE_VALUES, OpenFiles, converted
from rimuru.checkpoint.rounding import Rounder
from rimuru.checkpoint.safetensors.headers import READ_TYPES, StoredTensor
from rimuru.checkpoint.safetensors.layout import Layout, Rectangle, Weight, shifted
from rimuru.checkpoint.safetensors.pieces import expert_pieces
from rimuru.checkpoint.safetensors.unpacking import Unpacker
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.reference.codecs import dequantised
from rimuru.quant.formats import PLAIN, Format, MatrixLayout, PageLayout
from rimuru.quant.pieces import StoredPiece
from rimuru.quant.tables import StoredTable


class FileWeights:
    """`Weights` in safetensors files. Reads share no position and no buffer, so threads need no lock."""

    def __init__(self, tensors: Mapping[str, StoredTensor], layout: Layout) -> None:
        self._tensors = tensors
        self._layout = layout
        self._rounder = Rounder()  # for what a quantised release leaves plain, if that is asked for
        self.files = OpenFiles(tensor.path for tensor in tensors.values())

    def dense_parts(self, name: str, dtype: str) -> tuple[MatrixLayout, ...]:
        weight = self._layout.dense[name]
        if not (weight.stays_quantised and self._is_packed(weight)):
            return ()
        return tuple(self._matrix_layout(run, dtype) for run in self._runs(weight))

    def read_parts(self, name: str, out: tuple[Matrix, ...]) -> None:
        for run, matrix in zip(self._runs(self._layout.dense[name]), out, strict=True):
            self._read_matrix(run, matrix)

    @torch.inference_mode()
    def read_dense(self, name: str, out: Tensor) -> None:
        weight = self._layout.dense[name]
        if not self._is_packed(weight):
            self._read(weight, out)
            return
        matrix = Matrix.empty(self._matrix_layout(weight, "float32"))
        self._read_matrix(weight, matrix)
        out.copy_(converted(dequantised(matrix), out.dtype, weight.rectangles[0].tensor))

    def read_expert(self, layer: int, expert: int, out: Expert) -> None:
        rounded = [
            matrix.layout.format.quantised and not self._is_packed(weight)
            for weight, matrix in zip(self._layout.experts[layer, expert][:2], out[:2], strict=True)
        ]
        if any(rounded):
            self._rounder.fill(layer, expert, out, self._read_expert, rounded)
        else:
            self._read_expert(layer, expert, out)

    def expert_pieces(self, layer: int, expert: int, page: PageLayout) -> list[StoredPiece] | None:
        return expert_pieces(self._tensors, self._layout, layer, expert, page)

    def table(self, layer: int) -> StoredTable:
        parts, scale, constants = self._layout.tables[layer]
        for name, derived in constants.items():
            if tuple(self._values(name, 0, len(derived)).tolist()) != derived:
                raise StartupError(
                    f"{name!r} is not what seed, vocab_size and ngram_vocab_size_base in config.json give: "
                    "use the config.json that was saved with the checkpoint"
                )
        stored = [self._tensors[part.name] for part in parts]
        rows, columns = stored[0].shape
        factor = 1.0 if scale is None else float(self._values(scale.name, 0, 1))
        return StoredTable(
            tuple((part.path, part.start) for part in stored), rows, columns, stored[0].dtype, factor
        )

    def close(self) -> None:
        self._rounder.close()
        self.files.close()

    def _read_expert(self, layer: int, expert: int, out: Expert) -> None:
        weights = self._layout.experts[layer, expert]
        for weight, matrix in zip(weights[:2], out[:2], strict=True):
            self._read_matrix(weight, matrix)
        for weight, bias in zip(weights[2:], [bias for bias in out[2:] if bias is not None], strict=True):
            self._read(weight, bias)

    def _is_packed(self, weight: Weight) -> bool:
        return any(part.tensor in self._layout.packed for part in weight.rectangles)

    def _matrix_layout(self, run: Weight, dtype: str) -> MatrixLayout:
        (rows, columns), format = run.shape, PLAIN
        if packed := self._layout.packed.get(run.rectangles[0].tensor):
            format = packed.scheme.format
            if columns < packed.columns:
                format = format.sliced(columns)
        return MatrixLayout(format, rows, columns, dtype)

    def _unpackers(self) -> Callable[[str, int], Unpacker]:
        return cache(lambda name, index: Unpacker(self._layout.packed[name], index, self._values))

    def _runs(self, weight: Weight) -> list[Weight]:
        """Neighbouring parts stay together if both are plain, or both have one format and one order."""
        unpacker = self._unpackers()

        def kind(part: Rectangle) -> tuple[Format, bytes]:
            if part.tensor not in self._layout.packed:
                return PLAIN, b""
            format, order = self._layout.packed[part.tensor].scheme.format, unpacker(part.tensor, 0).order
            return format, b"" if order is None else order.numpy().tobytes()

        runs = (tuple(parts) for _, parts in groupby(weight.rectangles, kind))
        return [Weight(run, (sum(part.height for part in run), weight.shape[1])) for run in runs]

    @torch.inference_mode()
    def _read_matrix(self, weight: Weight, out: Matrix) -> None:
        if out.layout.format.quantised:
            self._repack(weight, out)
        else:
            self._read(weight, out.values)

    def _repack(self, weight: Weight, out: Matrix) -> None:
        unpackers, top, order = self._unpackers(), 0, None
        step = max(1, PIECE_VALUES // weight.rectangles[0].row_length)
        for part in weight.rectangles:
            packed = self._layout.packed[part.tensor]
            index = part.rows.start // packed.rows
            unpacker = unpackers(part.tensor, index)
            if unpacker.order is not None:
                if order is not None and not torch.equal(order, unpacker.order):
                    raise StartupError(
                        f"{part.tensor!r} and {weight.rectangles[0].tensor!r} read one input in different "
                        "activation orders, which is not supported: use a release made without desc_act"
                    )
                out.order.copy_(order := unpacker.order)
            rows = shifted(part.rows, -index * packed.rows)
            for first in range(0, len(rows), step):
                unpacker.write(out, top + first, rows[first : first + step], part.columns, part.muted)
            top += len(rows)

    # The mode is per thread, and a target made under it can be written only under it.
    @torch.inference_mode()
    def _read(self, weight: Weight, out: Tensor) -> None:
        if out.shape != weight.shape or not out.is_contiguous() or not out.is_floating_point():
            raise ValueError(
                f"{weight.rectangles[0].tensor} needs a contiguous float target of shape "
                f"{list(weight.shape)}, not {out.dtype} of shape {list(out.shape)} "
                f"with strides {list(out.stride())}"
            )
        targets = out.detach().view(len(out), -1).split([part.height for part in weight.rectangles])
        for part, target in zip(weight.rectangles, targets, strict=True):
            if part.transposed:
                target = target.T
            if (
                target.is_cpu
                and target.is_contiguous()
                and target.dtype == self._dtype(part.tensor)
                and len(part.columns) == part.row_length
            ):
                self._read_rows(part, part.rows.start, target)
                continue
            for first, piece in self._pieces(part):
                # Converted on the host, so that the device needs no memory beyond the target.
                target[first : first + len(piece)].copy_(converted(piece, target.dtype, part.tensor))
        if weight.add_one:
            out.detach().add_(1)

    def _pieces(self, part: Rectangle) -> Iterator[tuple[int, Tensor]]:
        """Yields (first row, values), each valid until the next."""
        rows = len(part.rows)
        step = min(rows, PIECE_VALUES // part.row_length)
        buffer = torch.empty(step, part.row_length, dtype=self._dtype(part.tensor), device="cpu")
        for first in range(0, rows, step):
            piece = buffer[: rows - first]
            self._read_rows(part, part.rows.start + first, piece)
            yield first, piece[:, part.columns.start : part.columns.stop : part.columns.step]

    def _read_rows(self, part: Rectangle, first: int, out: Tensor) -> None:
        self._fill(part.tensor, first * part.row_length, out)

    def _values(self, name: str, first: int, count: int) -> Tensor:
        self._fill(name, first, out := torch.empty(count, dtype=self._dtype(name), device="cpu"))
        return out

    def _fill(self, name: str, first: int, out: Tensor) -> None:
        tensor = self._tensors[name]
        self.files.fill(tensor.path, tensor.start + first * out.element_size(), out, name)

    def _dtype(self, name: str) -> torch.dtype:
        return getattr(torch, READ_TYPES[self._tensors[name].dtype])
