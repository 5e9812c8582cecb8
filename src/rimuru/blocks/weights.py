"""How a weight is put together from a checkpoint's tensors, and which part of it a rank takes."""

import math
from typing import Literal, NamedTuple


class Axis(NamedTuple):
    """`units` runs of `size` indices. Ranks share out whole units, such as heads."""

    units: int
    size: int = 1
    split: str = ""  # what the units are called, if ranks share them out; otherwise each has them all
    repeats: bool = False  # whether several ranks may hold one unit, where there are too few

    @property
    def length(self) -> int:
        return self.units * self.size


class StoredRows(NamedTuple):
    """One of the runs of rows in a stored tensor of the shape [sum of `runs`, *`columns`]."""

    name: str  # in safetensors files, after the layer's prefix
    runs: tuple[Axis, ...]
    run: int
    columns: tuple[Axis, ...]  # none for a vector. Only the last may be split, or longer than one
    groups: int = 1  # the rows lie in this many groups, each with its share of every run
    other_names: tuple[str, ...] = ()  # that some checkpoints give the tensor
    broadcast: bool = False  # a vector that may be stored in any shape, or as one value for all its rows

    @property
    def rows(self) -> Axis:
        return self.runs[self.run]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return sum(run.length for run in self.runs), *(axis.length for axis in self.columns)


def pieces(name: str, runs: list[Axis], *columns: Axis, groups: int = 1) -> list[StoredRows]:
    return [StoredRows(name, tuple(runs), run, columns, groups) for run in range(len(runs))]


def stored(name: str, rows: Axis, *columns: Axis) -> StoredRows:
    """A tensor that is one piece."""
    return StoredRows(name, (rows,), 0, columns)


# projection  multiplies activations, and a quantised release may store it in its format
# matrix      likewise, but releases leave it plain, so sizes count on that
# values      held plain, in the model's type
# float32     held plain, in float32
# gain        an RMS norm's, in float32: the stored weight, plus one in families that add one
# indices     stored as whole numbers, and held in float32, which is exact for them
Role = Literal["projection", "matrix", "values", "float32", "gain", "indices"]


class WeightSpec(NamedTuple):
    role: Role
    pieces: tuple[StoredRows, ...]  # stacked row-wise
    summed: bool = False  # a bias on an output that ranks add up, so only one of them may hold it

    @property
    def shape(self) -> tuple[int, ...]:
        """Matrices are [out, in]."""
        return sum(piece.rows.length for piece in self.pieces), *self.pieces[0].stored_shape[1:][-1:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dtype(self, model_dtype: str) -> str:
        return "float32" if self.role in ("float32", "gain", "indices") else model_dtype


def weight(role: Role, *pieces: StoredRows, summed: bool = False) -> WeightSpec:
    return WeightSpec(role, pieces, summed)


def gain(name: str, size: int) -> WeightSpec:
    return weight("gain", stored(name, Axis(size)))
