"""How matrices lie in memory: the same on the host, on the bus and on the device. Sizes only, no tensors.

Every published scheme is converted to one of a few formats while it loads. A quantised matrix is

    weight[row, order[k]] = (decode(code[row, k]) - zero[row, k // group]) * scale[row, k // group]

where `order` is the identity unless the format is `ordered`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from rimuru.config import DTYPE_BYTES

# int4 and int8 codes are unsigned. fp8 is E4M3 without NaN, and fp4 is E2M1.
Code = Literal["plain", "int4", "int8", "fp8", "fp4"]
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8, "fp4": 4}

# A row of codes is little-endian 16-bit words, in blocks of this many. With P codes to a word, word `j` of a
# block holds the block's codes j, j + 16, ... j + 16 (P - 1), lowest bits first. So one shift and one mask
# of a block give 16 consecutive codes, each in a 16-bit lane, on a GPU and on a CPU alike.
BLOCK_WORDS = 16
ROW_MULTIPLE = 64  # rows are padded to this many codes, with codes whose bits are zero
GROUP_MULTIPLE = 32
_ALIGNMENT = 64  # bytes, of each part of a quantised matrix


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


@dataclass(frozen=True)
class Format:
    code: Code = "plain"
    group: int = 0  # a multiple of `GROUP_MULTIPLE`; 0 gives each row one scale
    zeros: bool = False  # int4 and int8 only. Without them the zero is 8 or 128; for fp8 and fp4 it is 0
    ordered: bool = False  # GPTQ's activation order

    def __post_init__(self) -> None:
        if self.group < 0 or self.group % GROUP_MULTIPLE or (self.zeros and not self.code.startswith("int")):
            raise ValueError(f"There is no such format: {self}")

    @property
    def quantised(self) -> bool:
        return self.code != "plain"

    def sliced(self, columns: int) -> "Format":
        """For slices of `columns` each. Smaller groups that repeat a scale hold exactly the same values."""
        return replace(self, group=math.gcd(self.group, columns)) if self.group else self

    def cut_obstacle(self, columns: int, ranks: int) -> str | None:
        """Why a matrix cannot be cut between its columns, along which the scales are grouped."""
        if self.ordered:
            return "activation order (desc_act) spreads each group of scales over every rank's columns"
        if self.group and columns // ranks % GROUP_MULTIPLE:
            return (
                f"{columns} columns of {self} would leave each rank {columns // ranks}, "
                f"which is no multiple of {GROUP_MULTIPLE}"
            )
        return None

    def __str__(self) -> str:
        return self.code + (f" in groups of {self.group}" if self.group else "")


PLAIN = Format()


class ExpertFormats(NamedTuple):
    gate_up: Format = PLAIN
    down: Format = PLAIN


@dataclass(frozen=True)
class MatrixLayout:
    """[rows, columns], multiplied with activations of `dtype`. A plain one is just its values, row by row.

    A quantised one is codes [rows, padded columns], scales [rows, groups], any zeros (uint8, shaped as the
    scales) and any order (int32 [columns]). Offsets are in bytes from the matrix's start.
    """

    format: Format
    rows: int
    columns: int
    dtype: str

    @property
    def padded_columns(self) -> int:
        return _round_up(self.columns, ROW_MULTIPLE) if self.format.quantised else self.columns

    @property
    def row_bytes(self) -> int:
        return self.padded_columns * CODE_BITS.get(self.format.code, 8 * DTYPE_BYTES[self.dtype]) // 8

    @property
    def group(self) -> int:
        return self.format.group or self.padded_columns

    @property
    def groups(self) -> int:
        """In a row. They cover its padding too, with finite scales."""
        return -(-self.padded_columns // self.group)

    @property
    def scale_type(self) -> str:
        """fp4's is an exponent: 2 ** (byte - 127). fp8's are too small for float16."""
        return {"fp4": "uint8", "fp8": "float32"}.get(self.format.code, self.dtype)

    @cached_property
    def scales_at(self) -> int:
        return _round_up(self.rows * self.row_bytes, _ALIGNMENT)

    @cached_property
    def zeros_at(self) -> int:
        size = self.rows * self.groups * DTYPE_BYTES.get(self.scale_type, 1)
        return self.scales_at + _round_up(size, _ALIGNMENT)

    @cached_property
    def order_at(self) -> int:
        return self.zeros_at + self.format.zeros * _round_up(self.rows * self.groups, _ALIGNMENT)

    @cached_property
    def nbytes(self) -> int:
        if not self.format.quantised:
            return self.rows * self.row_bytes
        return self.order_at + self.format.ordered * _round_up(4 * self.columns, _ALIGNMENT)


class Activation(NamedTuple):
    """What joins an expert's gate and up.

    silu:    silu(gate) * up
    gpt_oss: gate * sigmoid(`GATE_SLOPE` * gate) * (up + 1), with gate at most `limit` and up within it
    """

    kind: Literal["silu", "gpt_oss"]
    limit: float = 0.0


SILU = Activation("silu")
GATE_SLOPE = 1.702


@dataclass(frozen=True)
class PageLayout:
    """One expert: gate/up [2 * width, hidden] with gate's rows first, then down [hidden, width], then any
    biases in `dtype`: gate/up's [2 * width] and down's [hidden].
    """

    hidden: int
    width: int
    dtype: str
    format: Format = PLAIN
    biased: bool = False
    activation: Activation = SILU

    @cached_property
    def gate_up(self) -> MatrixLayout:
        return MatrixLayout(self.format, 2 * self.width, self.hidden, self.dtype)

    @cached_property
    def down(self) -> MatrixLayout:
        return MatrixLayout(self.format, self.hidden, self.width, self.dtype)

    @property
    def down_at(self) -> int:
        return self.gate_up.nbytes

    @property
    def biases_at(self) -> int:
        return self.down_at + self.down.nbytes

    @property
    def nbytes(self) -> int:
        return self.biases_at + self.biased * (2 * self.width + self.hidden) * DTYPE_BYTES[self.dtype]
