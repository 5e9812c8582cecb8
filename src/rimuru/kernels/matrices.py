"""Tensors over the bytes that `rimuru.quant.formats` lays out."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rimuru.quant.formats import MatrixLayout, PageLayout


class Matrix(NamedTuple):
    layout: MatrixLayout
    bytes: Tensor

    @classmethod
    def empty(cls, layout: MatrixLayout, device: torch.device | str = "cpu") -> Self:
        return cls(layout, torch.empty(layout.nbytes, dtype=torch.uint8, device=device))

    def part(self, name: str) -> Tensor:
        part, start = self.layout.parts[name], self.layout.offsets[name]
        octets = self.bytes[start : start + part.nbytes(self.layout.rows)]
        return octets.view(getattr(torch, part.type)).view(-1, part.length)

    @property
    def values(self) -> Tensor:
        """Of a plain matrix."""
        return self.part("values")

    @property
    def order(self) -> Tensor:
        return self.bytes[self.layout.offsets["order"] :][: 4 * self.layout.columns].view(torch.int32)


class CodecReference(ABC):
    """The plain way to read and write a codec's parts."""

    @abstractmethod
    def decode(self, matrix: Matrix) -> Tensor:
        """[rows, columns], the columns as they lie: float32, or a lossless codec's very values."""

    def scale_random(self, matrix: Matrix, exponent: int) -> None:
        """The first part holds random bits. Makes them weights of about 2 ** `exponent`, for a stand-in."""
        raise NotImplementedError

    def write_shared(self, matrix: Matrix) -> None:  # noqa: B027
        """Fills the parts that all rows share, if the codec has any."""

    def round_into(self, matrix: Matrix, first_row: int, rows: Tensor) -> bool:
        """Writes the nearest weights, if `--quantization` offers the codec. False unless all are finite."""
        raise NotImplementedError

    def pack(self, matrix: Matrix, values: Tensor) -> bool:
        """Writes all of `values`, if the codec is lossless. False if it cannot hold them."""
        raise NotImplementedError


class Expert(NamedTuple):
    gate_up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    @classmethod
    def at(cls, page: Tensor, layout: PageLayout) -> Self:
        """`page` is bytes, and may go on beyond the expert."""
        gate_up = Matrix(layout.gate_up, page[: layout.down_at])
        down = Matrix(layout.down, page[layout.down_at : layout.biases_at])
        if not layout.biased:
            return cls(gate_up, down, None, None)
        biases = page[layout.biases_at : layout.nbytes].view(getattr(torch, layout.dtype))
        return cls(gate_up, down, *biases.split([layout.gate_up.rows, layout.hidden]))


# A dense weight: plain, or matrices that are stacked row-wise, of which some are quantised.
Dense = Tensor | tuple[Matrix, ...]
