"""Rounds plain experts to the nearest values of a quantised format. It needs no calibration data."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import SimpleQueue

import torch
from torch import Tensor

from rimuru.checkpoint.source import Weights
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.quant.formats import PLAIN, MatrixLayout
from rimuru.quant.tables import StoredTable
from rimuru.utils.units import GIB

_PIECE_VALUES = 1 << 20  # no fewer than the widest row allowed
_MOST_PLAIN_BYTES = 1 * GIB  # for all threads together: one of Mixtral's experts is a third of that


class RoundingWeights:
    """`Weights` over others, whose experts are plain. Every target has the same layout."""

    def __init__(self, plain: Weights) -> None:
        self._plain, self._rounder, self.files = plain, Rounder(), plain.files

    def dense_parts(self, name: str, dtype: str) -> tuple[MatrixLayout, ...]:
        return self._plain.dense_parts(name, dtype)

    def read_dense(self, name: str, out: Tensor) -> None:
        self._plain.read_dense(name, out)

    def read_parts(self, name: str, out: tuple[Matrix, ...]) -> None:
        self._plain.read_parts(name, out)

    def read_expert(self, layer: int, expert: int, out: Expert) -> None:
        self._rounder.fill(layer, expert, out, self._plain.read_expert)

    def table(self, layer: int) -> StoredTable:
        return self._plain.table(layer)

    def close(self) -> None:
        self._rounder.close()
        self._plain.close()


class Rounder:
    """Lends threads the room for plain experts, within a cap for all together. Targets have one layout."""

    def __init__(self) -> None:
        self._spare: SimpleQueue[list[Matrix]] = SimpleQueue()
        self._held = 0  # bytes, lent or spare
        self._lock = threading.Lock()

    @torch.inference_mode()
    def fill(
        self,
        layer: int,
        expert: int,
        out: Expert,
        read: Callable[[int, int, Expert], None],
        plain: Sequence[bool] = (True, True),
    ) -> None:
        """`plain` says which of gate/up and down are so in the source. `read` fills any other directly."""
        room = self._borrow(out)
        try:
            matrices = [
                own if is_plain else target
                for own, target, is_plain in zip(room, out[:2], plain, strict=True)
            ]
            read(layer, expert, out._replace(gate_up=matrices[0], down=matrices[1]))
            for source, target in zip(matrices, out[:2], strict=True):
                if source is not target:
                    _round_into(target, source.values, f"expert {expert} of layer {layer}")
        finally:
            self._spare.put(room)

    def close(self) -> None:
        self._spare, self._held = SimpleQueue(), 0

    def _borrow(self, like: Expert) -> list[Matrix]:
        """Room for a plain expert. It waits for another thread's if no more may be made."""
        layouts = [replace(matrix.layout, format=PLAIN) for matrix in like[:2]]
        size = sum(layout.nbytes for layout in layouts)
        with self._lock:
            if self._spare.empty() and (not self._held or self._held + size <= _MOST_PLAIN_BYTES):
                self._held += size
                return [Matrix.empty(layout) for layout in layouts]
        return self._spare.get()


def _round_into(target: Matrix, values: Tensor, title: str) -> None:
    codec, step = REFERENCES[target.layout.format.code], _PIECE_VALUES // target.layout.columns
    for index, rows in enumerate(values.split(step)):
        if not codec.round_into(target, index * step, rows):
            raise StartupError(
                f"{title} holds a value that is not finite, and so cannot be quantised: "
                "use an intact copy of the model"
            )
    if target.layout.format.ordered:
        target.order.copy_(torch.arange(target.layout.columns))
