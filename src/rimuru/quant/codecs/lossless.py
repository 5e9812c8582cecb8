"""Bfloat16 in twelve bits a weight, with nothing lost.

Nearly all weights of a row lie within 16 binades. A code is such a weight's bits less the row's base, the
lowest of those exponents, which leaves bits 11 to 14 clear. So three words have room for a fourth code:

    bit      15    14 ... 11                10 ... 7   6 ... 0
    first    sign  fourth's bits 3 ... 0    exponent   mantissa
    second   sign  fourth's bits 7 ... 4    exponent   mantissa
    third    sign  its sign, bits 10 ... 8  exponent   mantissa

A run of `RUN_COLUMNS` lies as `PLANE_WORDS` first words, as many second and as many third ones. They hold its
first three quarters, and between them the last. Any other weight is an outlier: its code is 0, as that of a
row's padding is, and one list for the whole matrix gives its column and its bits.
"""

from dataclasses import dataclass

from rimuru.quant.formats import Format, KernelSpeeds, MatrixLayout, Part

PLANE_WORDS = 32
RUN_COLUMNS = 4 * PLANE_WORDS
BINADES = 16
HIGHEST_BASE = 254 - (BINADES - 1)  # so every code is finite, and infinities and NaN are outliers
BASE_BITS = 8

# The list has room for one outlier in so many weights, which adds 1%. Short rows get up to twice that, since
# each dead neuron makes a whole column of down outliers.
_COLUMNS_PER_OUTLIER, _SHORT_ROWS_OUTLIERS = 256, 6
_MOST_COLUMNS, _MOST_OUTLIERS = 1 << 16, (1 << 31 - BASE_BITS) - 1


@dataclass(frozen=True)
class Bf12(Format):
    """Its parts:

    words     the rows' runs
    bases     for each row, (the outliers up to and including its own) << `BASE_BITS` | its base
    outliers  column << 16 | bits, in the matrix's order and then zeros. The rows share its room freely
    """

    code, quantised, lossless = "bf12", True, True
    speeds = KernelSpeeds(0.92, 0.25, 0.96, 0.86, 0.80)

    def padded(self, columns: int) -> int:
        return columns + -columns % RUN_COLUMNS

    def parts(self, columns: int, dtype: str) -> tuple[Part, ...]:
        room = -(-columns // _COLUMNS_PER_OUTLIER)
        return (
            Part("words", "int16", self.padded(columns) * 3 // 4),
            Part("bases", "int32", 1),
            Part("outliers", "int32", max(room, min(2 * room, _SHORT_ROWS_OUTLIERS))),
        )

    @classmethod
    def for_packing(cls, matrix: MatrixLayout) -> Format:
        """The matrix's own format, unless this one can hold it and is smaller."""
        packed = MatrixLayout(cls(), matrix.rows, matrix.columns, matrix.dtype)
        holds = (
            matrix.dtype == "bfloat16"
            and not matrix.format.quantised
            and matrix.columns <= _MOST_COLUMNS
            and matrix.rows * packed.parts["outliers"].length <= _MOST_OUTLIERS
        )
        return packed.format if holds and packed.nbytes < matrix.nbytes else matrix.format
