"""The reference for `rimuru.quant.codecs.lossless`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.matrices import CodecReference, Matrix
from rimuru.quant.codecs.lossless import BASE_BITS, BINADES, HIGHEST_BASE, PLANE_WORDS, RUN_COLUMNS

_OWN_BITS = 0x87FF


class Bf12Reference(CodecReference):
    def decode(self, matrix: Matrix) -> Tensor:
        rows, entries = matrix.layout.rows, matrix.part("bases")[:, 0]
        first, second, third = matrix.part("words").int().view(rows, -1, 3, PLANE_WORDS).unbind(2)
        fourth = (
            first >> 11 & 15 | (second >> 11 & 15) << 4 | (third >> 11 & 7) << 8 | (third >> 14 & 1) << 15
        )
        codes = torch.stack([first, second, third, fourth], dim=2).view(rows, -1) & _OWN_BITS
        bits = codes[:, : matrix.layout.columns] + (entries[:, None] % (1 << BASE_BITS) << 7)
        counts = (entries >> BASE_BITS).diff(prepend=entries.new_zeros(1))
        owners = torch.repeat_interleave(counts)
        outliers = matrix.part("outliers").flatten()[: len(owners)]
        bits[owners, outliers >> 16 & 0xFFFF] = outliers & 0xFFFF
        return bits.short().view(torch.bfloat16)

    def pack(self, matrix: Matrix, values: Tensor) -> bool:
        bits, listed = values.view(torch.int16).int() & 0xFFFF, matrix.part("outliers")
        exponents = bits >> 7 & 255
        bases = _choose_bases(exponents, listed.shape[1])
        outside = (exponents < bases) | (exponents >= bases + BINADES)
        if outside.sum() > listed.numel():
            return False
        codes = torch.where(outside, 0, bits - (bases << 7))
        codes = F.pad(codes, (0, -codes.shape[1] % RUN_COLUMNS)).view(len(codes), -1, 4, PLANE_WORDS)
        first, second, third, fourth = codes.unbind(2)
        spare = fourth & 15, fourth >> 4 & 15, fourth >> 8 & 7 | fourth >> 15 << 3
        words = torch.stack([first, second, third], dim=2) | torch.stack(spare, dim=2) << 11
        outliers = outside.nonzero()[:, 1] << 16 | bits[outside]
        matrix.part("words").copy_(words.flatten(1))
        matrix.part("bases").copy_(outside.sum(1, keepdim=True).cumsum(0) << BASE_BITS | bases)
        listed.zero_().view(-1)[: len(outliers)] = outliers
        return True


def _choose_bases(exponents: Tensor, room: int) -> Tensor:
    """[rows, 1]. The binades end with the row's largest finite weight, unless that leaves out more than the
    row's own `room` in the list. Then they are the lowest that hold the most.
    """
    counts = exponents.new_zeros(len(exponents), 256).scatter_add_(
        1, exponents.long(), torch.ones_like(exponents)
    )
    held = counts.unfold(1, BINADES, 1)[:, : HIGHEST_BASE + 1].sum(-1)  # [rows, base]
    top = (
        (exponents.masked_fill(exponents == 255, 0).amax(1, keepdim=True) - (BINADES - 1)).clamp(min=0).long()
    )
    return torch.where(exponents.shape[1] - held.gather(1, top) <= room, top, held.argmax(1, keepdim=True))
