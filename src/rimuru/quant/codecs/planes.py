"""What the codecs share whose codes have four or eight bits, and one scale for each group of columns.

A row of codes is little-endian 16-bit words, in blocks of `BLOCK_WORDS`. With P codes to a word, word `j` of
a block holds the block's codes j, j + 16, ... j + 16 (P - 1), lowest bits first. So one shift and one mask
of a block give a plane: 16 consecutive codes, each in a 16-bit lane, on a GPU and on a CPU alike.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from rimuru.quant.formats import Format, Part

BLOCK_WORDS = 16
GROUP_MULTIPLE = 32
_ROW_MULTIPLE = 64  # rows are padded to this many codes, with codes whose bits are zero


@dataclass(frozen=True)
class Planes(Format):
    quantised = True
    bits: ClassVar[int]
    scale_type: ClassVar[str | None] = None  # None for the activations' own

    group: int = 0  # a multiple of `GROUP_MULTIPLE`; 0 gives each row one scale

    def __post_init__(self) -> None:
        if self.group < 0 or self.group % GROUP_MULTIPLE:
            raise ValueError(f"There is no such format: {self}")

    def __str__(self) -> str:
        return self.code + (f" in groups of {self.group}" if self.group else "")

    def padded(self, columns: int) -> int:
        return columns + -columns % _ROW_MULTIPLE

    def settings(self, columns: int) -> tuple[int, int]:
        """The columns in a group, and the groups in a row. Those cover its padding, with finite scales."""
        group = self.group or self.padded(columns)
        return min(group, self.padded(columns)), -(-self.padded(columns) // group)

    def parts(self, columns: int, dtype: str) -> tuple[Part, ...]:
        words = Part("words", "int16", self.padded(columns) * self.bits // 16)
        return words, Part("scales", self.scale_type or dtype, self.settings(columns)[1])

    @property
    def column_unit(self) -> int:
        return self.group or 1

    def sliced(self, columns: int) -> Self:
        """Smaller groups that repeat a scale hold exactly the same values."""
        return replace(self, group=math.gcd(self.group, columns)) if self.group else self

    def cut_obstacle(self, columns: int, ranks: int) -> str | None:
        if self.ordered:
            return "activation order (desc_act) spreads each group of scales over every rank's columns"
        if self.group and columns // ranks % GROUP_MULTIPLE:
            return (
                f"{columns} columns of {self} would leave each rank {columns // ranks}, "
                f"which is no multiple of {GROUP_MULTIPLE}"
            )
        return None
