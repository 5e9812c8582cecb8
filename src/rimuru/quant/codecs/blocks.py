"""ggml's block types and NVFP4, repacked without loss. A weight is its code's value times its group's scale,
plus any offset.

codes   A row is the codes' low bits, then any high bits. Each of the two fields lies in planes, as `planes`
        describes, and is padded to whole blocks of words.
scales  One entry for each group: its scale, and above that any minimum.
supers  Where entries are bytes, what multiplies them: for each superblock a factor of its scales, then any
        factor of its minimums, which are taken off. NVFP4 has one factor for each row.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from rimuru.quant.codecs.planes import BLOCK_WORDS
from rimuru.quant.formats import Format, KernelSpeeds, Part

SPAN = 32  # the fewest columns at which a row can be cut
QUAD = 4 * BLOCK_WORDS  # rows are padded to this many columns, with scales of zero
SUPERBLOCK = 256


@dataclass(frozen=True)
class Superblocks(Format):
    """What `Blocks` and the grids share."""

    quantised = True
    group: ClassVar[int] = 32  # columns that share a scale
    has_superblocks: ClassVar[bool] = True

    superblock: int = SUPERBLOCK  # columns that share a factor. Slices repeat it in smaller superblocks
    ordered: bool = False

    def __str__(self) -> str:
        return self.code.upper()

    def padded(self, columns: int) -> int:
        return columns + -columns % QUAD

    def supers(self, columns: int) -> int:
        return -(-self.padded(columns) // self.superblock)

    def settings(self, columns: int) -> tuple[int, int]:
        """The columns in a superblock, and in a padded row."""
        return self.superblock, self.padded(columns)

    @property
    def column_unit(self) -> int:
        return self.superblock if self.has_superblocks else SPAN

    def sliced(self, columns: int) -> Self:
        return replace(self, superblock=math.gcd(self.superblock, columns)) if self.has_superblocks else self

    def cut_obstacle(self, columns: int, ranks: int) -> str | None:
        if columns % (ranks * SPAN):
            return (
                f"{columns} columns of {self} would leave each rank {columns // ranks}, "
                f"which is no multiple of {SPAN}"
            )
        return None


class Blocks(Superblocks):
    low_bits: ClassVar[int] = 4
    high_bits: ClassVar[int] = 0
    zero: ClassVar[int] = 0  # the code whose value is nothing
    table: ClassVar[tuple[float, ...]] = ()  # the codes' values, if they are not evenly spaced
    scale_type: ClassVar[Literal["float16", "int8", "e4m3"]] = "int8"
    minimum_at: ClassVar[int] = 0  # the bit of an entry at which its minimum starts; 0 without

    @property
    def bits(self) -> int:
        return self.low_bits + self.high_bits

    @property
    def entry_bytes(self) -> int:
        return self.minimum_at // 4 or (2 if self.scale_type == "float16" else 1)

    def field_words(self, bits: int, columns: int) -> int:
        return -(-self.padded(columns) * bits // (16 * BLOCK_WORDS)) * BLOCK_WORDS

    def parts(self, columns: int, dtype: str) -> tuple[Part, ...]:
        words = self.field_words(self.low_bits, columns) + self.field_words(self.high_bits, columns)
        entries = self.padded(columns) // self.group * self.entry_bytes
        parts = Part("codes", "int16", words), Part("scales", "uint8", entries)
        if self.scale_type == "int8":
            return *parts, Part("supers", "float16", self.supers(columns) * (2 if self.minimum_at else 1))
        return (*parts, Part("supers", "float32", 1)) if self.scale_type == "e4m3" else parts


class _SmallBlocks(Blocks):
    scale_type, has_superblocks = "float16", False


_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# From measurements of Q4_K and Q6_K, and on the GPU of Q2_K, Q5_K, IQ4_XS and NVFP4. The rest are estimates.
_TWO_BITS = KernelSpeeds(0.40, 0.30, 0.50, 0.30, 0.15)
_FOUR_BITS = KernelSpeeds(0.76, 0.36, 0.78, 0.49, 0.25)
_FIVE_BITS = KernelSpeeds(0.75, 0.29, 0.80, 0.55, 0.28)
_SIX_BITS = KernelSpeeds(0.85, 0.30, 0.82, 0.60, 0.29)
_LOOKED_UP = _FOUR_BITS._replace(gpu_read=0.55, gpu_arithmetic=0.30)


class Q4_0(_SmallBlocks):
    code, zero, speeds = "q4_0", 8, _FOUR_BITS


class Q4_1(_SmallBlocks):
    code, minimum_at, speeds = "q4_1", 16, _FOUR_BITS


class Q5_0(_SmallBlocks):
    code, high_bits, zero, speeds = "q5_0", 1, 16, _FIVE_BITS


class Q5_1(_SmallBlocks):
    code, high_bits, minimum_at, speeds = "q5_1", 1, 16, _FIVE_BITS


class Q8_0(_SmallBlocks):
    code, high_bits, zero = "q8_0", 4, 128
    speeds = KernelSpeeds(0.85, 0.35, 0.90, 0.70, 0.45)


class IQ4_NL(_SmallBlocks):
    code, table, speeds = "iq4_nl", _UNEVEN, _LOOKED_UP


class Q2_K(Blocks):
    code, low_bits, group, minimum_at, speeds = "q2_k", 2, 16, 4, _TWO_BITS


class Q3_K(Blocks):
    code, low_bits, high_bits, zero, group, speeds = "q3_k", 2, 1, 4, 16, _TWO_BITS


class Q4_K(Blocks):
    code, minimum_at, speeds = "q4_k", 8, _FOUR_BITS


class Q5_K(Blocks):
    code, high_bits, minimum_at, speeds = "q5_k", 1, 8, _FIVE_BITS


class Q6_K(Blocks):
    code, high_bits, zero, group, speeds = "q6_k", 2, 32, 16, _SIX_BITS


class IQ4_XS(Blocks):
    code, table, speeds = "iq4_xs", _UNEVEN, _LOOKED_UP


class Nvfp4(Blocks):
    """Its codes are E2M1, and its scales E4M3 without a sign."""

    code, group, scale_type, has_superblocks = "nvfp4", 16, "e4m3", False
    speeds = _FOUR_BITS._replace(gpu_read=0.80, gpu_arithmetic=0.43)
    table = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


BLOCKS = tuple(
    kind() for kind in (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, Nvfp4)
)
