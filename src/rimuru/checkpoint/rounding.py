"""Rounds plain weights to the nearest values of a quantised format. It needs no calibration data."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue

import torch
from torch import Tensor

from rimuru.checkpoint.source import Weights
from rimuru.errors import StartupError
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.quant.formats import PLAIN, Format, MatrixLayout, PageLayout
from rimuru.quant.pieces import StoredPiece
from rimuru.quant.tables import StoredTable
from rimuru.utils.units import GIB

_PIECE_VALUES = 1 << 20  # no fewer than the widest row allowed
_MOST_PLAIN_BYTES = 1 * GIB  # for all threads together: one of Mixtral's experts is a third of that


class RoundingWeights:
    """`Weights` over others. It rounds the plain rows of each `dense` matrix to the format that it names, and
    with `experts` all the experts, which are plain. Every expert's target has the same layout.
    """

    def __init__(
        self,
        plain: Weights,
        experts: bool,
        dense: Mapping[str, Format],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._plain, self.files = plain, plain.files
        self._experts, self._dense, self._shapes = experts, dense, shapes
        self._rounder, self._budget = Rounder(), _PlainBudget()

    def dense_parts(self, name: str, dtype: str) -> tuple[MatrixLayout, ...]:
        parts = self._plain.dense_parts(name, dtype)
        if name not in self._dense:
            return parts
        rows, columns = self._shapes[name]
        return tuple(
            part if part.format.quantised else replace(part, format=self._dense[name])
            for part in parts or [MatrixLayout(PLAIN, rows, columns, dtype)]
        )

    def read_dense(self, name: str, out: Tensor) -> None:
        self._plain.read_dense(name, out)

    @torch.inference_mode()
    def read_parts(self, name: str, out: tuple[Matrix, ...]) -> None:
        if name not in self._dense:
            self._plain.read_parts(name, out)
            return
        parts = self._plain.dense_parts(name, out[0].layout.dtype)
        stored = parts or (replace(out[0].layout, format=PLAIN),)
        with self._budget.taken(sum(part.nbytes for part in stored if not part.format.quantised)):
            self._round_dense(name, stored, out, in_parts=bool(parts))

    def _round_dense(
        self, name: str, stored: Sequence[MatrixLayout], out: tuple[Matrix, ...], in_parts: bool
    ) -> None:
        sources = tuple(
            target if part.format.quantised else Matrix.empty(part)
            for part, target in zip(stored, out, strict=True)
        )
        if in_parts:
            self._plain.read_parts(name, sources)
        else:
            self._plain.read_dense(name, sources[0].values)
        for source, target in zip(sources, out, strict=True):
            if source is not target:
                _round_into(target, source.values, f"the matrix {name}")

    def read_expert(self, layer: int, expert: int, out: Expert) -> None:
        if self._experts:
            self._rounder.fill(layer, expert, out, self._plain.read_expert)
        else:
            self._plain.read_expert(layer, expert, out)

    def expert_pieces(self, layer: int, expert: int, page: PageLayout) -> list[StoredPiece] | None:
        return None if self._experts else self._plain.expert_pieces(layer, expert, page)

    def table(self, layer: int) -> StoredTable:
        return self._plain.table(layer)

    def close(self) -> None:
        self._rounder.close()
        self._plain.close()


class _PlainBudget:
    """Keeps the unrounded matrices that threads hold within a cap. A larger one waits to be alone."""

    def __init__(self) -> None:
        self._held, self._freed = 0, threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + size <= _MOST_PLAIN_BYTES)
            self._held += size
        try:
            yield
        finally:
            with self._freed:
                self._held -= size
                self._freed.notify_all()


class Rounder:
    """For several threads at once."""

    def __init__(self) -> None:
        self._rooms = PlainRooms()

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
        with self._rooms.lend(out, plain) as lent:
            read(layer, expert, lent)
            for source, target in zip(lent[:2], out[:2], strict=True):
                if source is not target:
                    _round_into(target, source.values, f"expert {expert} of layer {layer}")

    def close(self) -> None:
        self._rooms = PlainRooms()


class PlainRooms:
    """Lends threads the room for plain experts, within a cap for all together. Experts have one shape."""

    def __init__(self) -> None:
        self._spare: SimpleQueue[list[Matrix]] = SimpleQueue()
        self._held = 0  # bytes, lent or spare
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, out: Expert, plain: Sequence[bool]) -> Iterator[Expert]:
        """`out`, with plain room in place of those of gate/up and down that `plain` marks."""
        room = self._borrow(out)
        try:
            gate_up, down = (
                own if is_plain else target
                for own, target, is_plain in zip(room, out[:2], plain, strict=True)
            )
            yield out._replace(gate_up=gate_up, down=down)
        finally:
            self._spare.put(room)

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
