"""Writes and reads the codes and scales that `rimuru.quant.codecs.planes` lays out."""

from abc import abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.matrices import CodecReference, Matrix
from rimuru.quant.codecs.planes import BLOCK_WORDS
from rimuru.quant.formats import MatrixLayout


class PlanesReference(CodecReference):
    typical_exponent: int  # of a random code's value
    farthest: int  # that a code's value can be from zero

    def __init__(self, bits: int) -> None:
        self.bits = bits

    @abstractmethod
    def code_values(self, codes: Tensor, matrix: Matrix) -> Tensor:
        """In float32, before they are scaled."""

    def scale_values(self, stored: Tensor) -> Tensor:
        return stored.float()

    def decode(self, matrix: Matrix) -> Tensor:
        layout, words = matrix.layout, matrix.part("words")
        shifts = torch.arange(0, 16, self.bits, dtype=torch.int16, device=words.device)[:, None]
        planes = words.view(layout.rows, -1, 1, BLOCK_WORDS) >> shifts & (1 << self.bits) - 1
        values = self.code_values(planes.flatten(1)[:, : layout.columns], matrix)
        return values * by_column(self.scale_values(matrix.part("scales")), layout)

    def scale_random(self, matrix: Matrix, exponent: int) -> None:
        matrix.part("scales").fill_(2.0 ** (exponent - self.typical_exponent))

    def write(self, matrix: Matrix, first_row: int, octets: Tensor, **by_group: Tensor) -> None:
        """Some rows, from the host. `octets` are codes as `pack` gives them; the rest are other parts."""
        words = _as_words(_padded(octets, matrix.layout.row_bytes), self.bits).view(len(octets), -1)
        for name, rows in (by_group | {"words": words}).items():
            target = matrix.part(name)[first_row : first_row + len(rows)]
            target.copy_(_padded(rows, target.shape[1]))


def by_column(by_group: Tensor, layout: MatrixLayout) -> Tensor:
    group, _ = layout.format.settings(layout.columns)
    return by_group.float().repeat_interleave(group, dim=1)[:, : layout.columns]


def in_groups(rows: Tensor, layout: MatrixLayout) -> Tensor:
    """A float32 copy, [rows, groups, columns in each], padded with zeros."""
    group = min(layout.format.settings(layout.columns)[0], layout.columns)
    whole = _padded(rows, layout.columns + -layout.columns % group)
    return whole.to(torch.float32, copy=True).view(len(rows), -1, group)


def storable(steps: Tensor, scale_type: torch.dtype) -> Tensor:
    """Codes are chosen for the scale as it is stored, which is never zero."""
    limits = torch.finfo(scale_type)
    return steps.clamp_(min=max(limits.tiny * limits.eps, 1e-30)).to(scale_type)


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
