"""ggml's IQ2 and IQ3 types, in which an index picks the magnitudes of four or eight weights from a grid.

A weight is sign * magnitude * (2 * scale + 1) * `unit` * its superblock's factor. For each 32 columns:

codes   Each index's low byte; and after all the row's indices, a 32-bit word of signs, in which 1 is minus.
        With `parity` the word has seven bits for each eight weights, of which an even number are negative.
extras  The scales in four bits each, and from the ninth bit on the indices' high bits. With `parity` the last
        four of these bits lie at the top of the word of signs instead.
grid    Its entries, a byte to a magnitude. Each matrix has a copy, so kernels need nothing but its page.
"""

from typing import ClassVar

from rimuru.quant.codecs.blocks import SPAN, Superblocks
from rimuru.quant.formats import KernelSpeeds, Part


class Grid(Superblocks):
    speeds = KernelSpeeds(0.40, 0.15, 0.40, 0.22, 0.08)  # the CPU's are estimates
    entry: ClassVar[int] = 8  # weights
    high_bits: ClassVar[int] = 0  # of an index
    parity: ClassVar[bool] = True
    unit: ClassVar[float] = 1 / 8

    @property
    def extra_bytes(self) -> int:
        """Of a span."""
        return bool(self.high_bits) + (not self.parity)

    def parts(self, columns: int, dtype: str) -> tuple[Part, ...]:
        spans = self.padded(columns) // SPAN
        return (
            Part("codes", "uint8", spans * (SPAN // self.entry + 4)),
            Part("supers", "float16", self.supers(columns)),
            *([Part("extras", "uint8", spans * self.extra_bytes)] if self.extra_bytes else []),
            Part("grid", "uint8", (256 << self.high_bits) * self.entry, shared=True),
        )


class IQ2_XXS(Grid):
    code = "iq2_xxs"


class IQ2_XS(Grid):
    code, group, high_bits = "iq2_xs", 16, 1


class IQ2_S(Grid):
    code, group, high_bits, parity = "iq2_s", 16, 2, False


class IQ3_XXS(Grid):
    code, entry, unit = "iq3_xxs", 4, 1 / 4


class IQ3_S(Grid):
    code, entry, high_bits, parity, unit = "iq3_s", 4, 1, False, 1.0


GRIDS = tuple(kind() for kind in (IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S))
