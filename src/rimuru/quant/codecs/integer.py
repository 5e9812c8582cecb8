"""Unsigned codes, for which a weight is (code - zero) * scale."""

from dataclasses import dataclass
from typing import Self

from rimuru.quant.codecs.planes import GROUP_MULTIPLE, Planes
from rimuru.quant.formats import KernelSpeeds, Part


@dataclass(frozen=True)
class Integer(Planes):
    zeros: bool = False  # whether each group has its own. Otherwise the zero is the middle code
    ordered: bool = False

    def parts(self, columns: int, dtype: str) -> tuple[Part, ...]:
        words, scales = super().parts(columns, dtype)
        return (words, scales, Part("zeros", "uint8", scales.length)) if self.zeros else (words, scales)


class Int8(Integer):
    code, bits = "int8", 8
    speeds = KernelSpeeds(0.95, 0.38, 0.97, 0.85, 0.60)


class Int4(Integer):
    code, bits = "int4", 4
    speeds = KernelSpeeds(0.79, 0.47, 0.88, 0.63, 0.44)

    @classmethod
    def for_rounding(cls, columns: tuple[int, ...]) -> Self:
        whole = (group for group in (128, 64) if not any(each % group for each in columns))
        return cls(next(whole, GROUP_MULTIPLE), zeros=True)
