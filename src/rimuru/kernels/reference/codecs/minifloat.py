"""The references for `rimuru.quant.codecs.minifloat`."""

import torch
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs.planes import PlanesReference, in_groups, storable

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


class Fp8Reference(PlanesReference):
    typical_exponent, farthest = 6, 448

    def code_values(self, codes: Tensor, matrix: Matrix) -> Tensor:
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()

    def scale_random(self, matrix: Matrix, exponent: int) -> None:
        matrix.part("words").bitwise_and_(~0x0202)  # a NaN has all its low bits set
        super().scale_random(matrix, exponent)

    def round_into(self, matrix: Matrix, first_row: int, rows: Tensor) -> bool:
        values, top = in_groups(rows, matrix.layout), self.farthest
        scales = storable(torch.maximum(values.amax(-1), -values.amin(-1)) / top, torch.float32)
        codes = values.div_(scales[..., None]).clamp_(-top, top).to(torch.float8_e4m3fn).view(torch.uint8)
        self.write(matrix, first_row, codes.flatten(1)[:, : matrix.layout.columns], scales=scales)
        return bool(scales.isfinite().all())


class Fp4Reference(PlanesReference):
    typical_exponent, farthest = 1, 6

    def code_values(self, codes: Tensor, matrix: Matrix) -> Tensor:
        return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)[codes.int()]

    def scale_values(self, stored: Tensor) -> Tensor:
        return torch.exp2(stored.float() - 127)

    def scale_random(self, matrix: Matrix, exponent: int) -> None:
        matrix.part("scales").fill_(127 + exponent - self.typical_exponent)
