"""How matrices lie in memory: the same on the host, on the bus and on the device. Sizes only, no tensors.

A codec is a subclass of `Format`, in `codecs`. It names the parts of a matrix, and its own kernels alone know
what they mean.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, Literal, NamedTuple, Self

from rimuru.config import DTYPE_BYTES

_ALIGNMENT = 64  # bytes, of each part of a quantised matrix
_TYPE_BYTES = DTYPE_BYTES | {"uint8": 1, "int16": 2, "int32": 4}


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Part(NamedTuple):
    """A tensor [rows, length], or [1, length] if the rows share it."""

    name: str
    type: str
    length: int
    shared: bool = False

    def nbytes(self, rows: int) -> int:
        return self.row_bytes * (1 if self.shared else rows)

    @property
    def row_bytes(self) -> int:
        return self.length * _TYPE_BYTES[self.type]


class KernelSpeeds(NamedTuple):
    """For the cost model."""

    gpu_read: float  # share of the card's memory rate
    gpu_arithmetic: float  # share of its peak
    # Shares of the CPU's plain read, at so many tokens an expert.
    cpu_at_1: float
    cpu_at_4: float
    cpu_at_16: float


@dataclass(frozen=True)
class Format:
    """A codec with its settings. This class itself is plain values, in the activations' type."""

    code: ClassVar[str] = "plain"  # the codec's name in its registries
    quantised: ClassVar[bool] = False  # whether it has a codec's parts
    lossless: ClassVar[bool] = False  # whether those give back the plain values that were packed into them
    speeds: ClassVar[KernelSpeeds] = KernelSpeeds(1.0, 0.45, 1.0, 1.0, 0.94)
    ordered = False  # whether column k of the parts belongs to input `order[k]`, as with GPTQ's desc_act

    def __str__(self) -> str:
        return self.code

    def parts(self, columns: int, dtype: str) -> tuple[Part, ...]:
        """In the order in which they lie. The first is the bulk, which kernels stream."""
        return (Part("values", dtype, columns),)

    def settings(self, columns: int) -> tuple[int, int]:
        """Two numbers of the codec's own choice, for its kernels."""
        return 0, 0

    @property
    def column_unit(self) -> int:
        """Slices of a multiple of this many columns keep the format."""
        return 1

    def sliced(self, columns: int) -> Self:
        """What holds the same weights in slices of `columns` each."""
        return self

    def cut_obstacle(self, columns: int, ranks: int) -> str | None:
        """Why `columns` cannot be shared out evenly, if the format is in the way."""
        return None


PLAIN = Format()


@dataclass(frozen=True)
class MatrixLayout:
    """[rows, columns], multiplied with activations of `dtype`: its parts, then any order (int32 [columns]).

    Offsets are in bytes from the matrix's start.
    """

    format: Format
    rows: int
    columns: int
    dtype: str

    @cached_property
    def parts(self) -> dict[str, Part]:
        return {part.name: part for part in self.format.parts(self.columns, self.dtype)}

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = (_aligned(part.nbytes(self.rows)) for part in self.parts.values())
        return dict(zip((*self.parts, "order"), accumulate(sizes, initial=0), strict=True))

    @property
    def row_bytes(self) -> int:
        """Of the first part."""
        return next(iter(self.parts.values())).row_bytes

    @cached_property
    def nbytes(self) -> int:
        if not self.format.quantised:
            return self.rows * self.row_bytes
        return self.offsets["order"] + self.format.ordered * _aligned(4 * self.columns)


class ExpertFormats(NamedTuple):
    gate_up: Format = PLAIN
    down: Format = PLAIN

    def __str__(self) -> str:
        return " and ".join(map(str, dict.fromkeys(self)))

    @property
    def quantised(self) -> bool:
        return self.gate_up.quantised or self.down.quantised


_BOTH_PLAIN = ExpertFormats()


class Activation(NamedTuple):
    """What lies between an MLP's two products.

    silu:          silu(gate) * up
    clamped_silu:  likewise, with gate at most `limit` and up within it
    gelu:          gate * sigmoid(`GELU_SLOPE` * (gate + `GELU_CUBIC` * gate³)) * up, the tanh form
    gpt_oss:       gate * sigmoid(`GATE_SLOPE` * gate) * (up + 1), with gate at most `limit` and up within it
    relu2:         relu(up)². There is no gate
    """

    kind: Literal["silu", "clamped_silu", "gelu", "gpt_oss", "relu2"]
    limit: float = 0.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"

    @property
    def inputs(self) -> int:
        """The matrices whose products it takes."""
        return 1 + self.gated


SILU, GELU, RELU2 = Activation("silu"), Activation("gelu"), Activation("relu2")
GATE_SLOPE = 1.702
GELU_SLOPE, GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


@dataclass(frozen=True)
class PageLayout:
    """One expert: gate/up [2 * width, hidden] with gate's rows first, then down [hidden, width], then any
    biases in `dtype`: gate/up's [2 * width] and down's [hidden]. Without a gate, gate/up has only up's rows.
    """

    hidden: int
    width: int
    dtype: str
    formats: ExpertFormats = _BOTH_PLAIN
    biased: bool = False
    activation: Activation = SILU

    @cached_property
    def gate_up(self) -> MatrixLayout:
        return MatrixLayout(
            self.formats.gate_up, self.activation.inputs * self.width, self.hidden, self.dtype
        )

    @cached_property
    def down(self) -> MatrixLayout:
        return MatrixLayout(self.formats.down, self.hidden, self.width, self.dtype)

    @property
    def down_at(self) -> int:
        return _aligned(self.gate_up.nbytes) if self.formats.quantised else self.gate_up.nbytes

    @property
    def biases_at(self) -> int:
        return self.down_at + self.down.nbytes

    @property
    def nbytes(self) -> int:
        return self.biases_at + self.biased * (self.gate_up.rows + self.hidden) * DTYPE_BYTES[self.dtype]


def page_classes(layers: Iterable[PageLayout]) -> list[PageLayout]:
    """The distinct layouts, commonest first. A layout's place in this list is its page class."""
    return [layout for layout, _ in Counter(layers).most_common()]
