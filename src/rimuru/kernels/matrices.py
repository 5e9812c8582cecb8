"""Tensors over the bytes that `rimuru.quant.formats` lays out, and how to write and read them."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.quant.formats import BLOCK_WORDS, CODE_BITS, MatrixLayout, PageLayout

_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


class Matrix(NamedTuple):
    layout: MatrixLayout
    bytes: Tensor

    @classmethod
    def empty(cls, layout: MatrixLayout, device: torch.device | str = "cpu") -> Self:
        return cls(layout, torch.empty(layout.nbytes, dtype=torch.uint8, device=device))

    @property
    def values(self) -> Tensor:
        """Of a plain matrix."""
        return self._part(0, self.layout.dtype, self.layout.rows, self.layout.columns)

    @property
    def words(self) -> Tensor:
        return self._part(0, "int16", self.layout.rows, self.layout.row_bytes // 2)

    @property
    def scales(self) -> Tensor:
        return self._part(self.layout.scales_at, self.layout.scale_type, self.layout.rows, self.layout.groups)

    @property
    def zeros(self) -> Tensor:
        return self._part(self.layout.zeros_at, "uint8", self.layout.rows, self.layout.groups)

    @property
    def order(self) -> Tensor:
        return self._part(self.layout.order_at, "int32", self.layout.columns)

    def write(self, first_row: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> None:
        """Some rows, from the host. `codes` is uint8 [rows, columns]; the rest omit the padding's groups."""
        self.write_packed(first_row, pack(codes, CODE_BITS[self.layout.format.code]), scales, zeros)

    def write_packed(self, first_row: int, octets: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        """As `write`, with the codes as `pack` gives them."""
        layout, rows = self.layout, slice(first_row, first_row + len(octets))
        words = _as_words(_padded(octets, layout.row_bytes), CODE_BITS[layout.format.code])
        self.words[rows].copy_(words.view(len(octets), -1))
        self.scales[rows].copy_(_padded(scales, layout.groups))
        if zeros is not None:
            self.zeros[rows].copy_(_padded(zeros, layout.groups))

    def dequantised(self) -> Tensor:
        """[rows, columns] in the layout's dtype."""
        layout, code = self.layout, self.layout.format.code
        if not layout.format.quantised:
            return self.values
        bits, device = CODE_BITS[code], self.bytes.device
        shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=device)[:, None]
        planes = self.words.view(layout.rows, -1, 1, BLOCK_WORDS) >> shifts & (1 << bits) - 1
        codes = planes.flatten(1)[:, : layout.columns]

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(layout.group, dim=1)[:, : layout.columns]

        scales = self.scales
        if code == "fp4":
            values = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=device)[
                codes.int()
            ]
            scales = torch.exp2(scales.float() - 127)
        elif code == "fp8":
            values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        else:
            values = codes.float() - (by_column(self.zeros) if layout.format.zeros else 1 << bits - 1)
        values = (values * by_column(scales)).to(getattr(torch, layout.dtype))
        return values[:, self.order.argsort()] if layout.format.ordered else values

    def _part(self, start: int, type_name: str, *shape: int) -> Tensor:
        dtype = getattr(torch, type_name)
        return self.bytes[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Each row's codes one after another, lowest bits first, as most checkpoints store them."""
    if bits == 8:
        return codes
    pairs = _padded(codes, codes.shape[1] + codes.shape[1] % 2).flatten().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8).view(len(codes), -1)


def _as_words(octets: Tensor, bits: int) -> Tensor:
    """Whole blocks of packed codes, rearranged as a format's words. NumPy is the faster at strided copies."""
    runs = octets.numpy(force=True).reshape(-1).view(f"V{BLOCK_WORDS * bits // 8}")
    planes = runs.reshape(-1, 16 // bits).T.copy().view(np.uint8)  # plane p: every block's p-th 16 codes
    turns = [0, 1]
    if bits == 4:
        # Planes 0 and 1 trade nibbles, as do 2 and 3, to hold the even words' bytes and the odd words'.
        even, odd = planes[0::2].view(np.uint64), planes[1::2].view(np.uint64)
        change = (even >> 4 ^ odd) & 0x0F0F_0F0F_0F0F_0F0F
        even ^= change << 4
        odd ^= change
        turns = [0, 2, 1, 3]
    return torch.from_numpy(np.stack([planes[turn] for turn in turns], axis=1)).view(torch.int16)


def _padded(rows: Tensor, length: int) -> Tensor:
    return (rows if rows.shape[1] == length else F.pad(rows, (0, length - rows.shape[1]))).contiguous()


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
        return cls(gate_up, down, biases[: 2 * layout.width], biases[2 * layout.width :])


# A dense weight: plain, or matrices that are stacked row-wise, of which some are quantised.
Dense = Tensor | tuple[Matrix, ...]
