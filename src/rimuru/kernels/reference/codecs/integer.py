"""The reference for `rimuru.quant.codecs.integer`."""

import torch
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs.planes import PlanesReference, by_column, in_groups, pack, storable


class IntegerReference(PlanesReference):
    def __init__(self, bits: int) -> None:
        super().__init__(bits)
        self.typical_exponent, self.farthest, self._middle = bits - 2, (1 << bits) - 1, 1 << bits - 1

    def code_values(self, codes: Tensor, matrix: Matrix) -> Tensor:
        own_zeros = "zeros" in matrix.layout.parts
        return codes.float() - (by_column(matrix.part("zeros"), matrix.layout) if own_zeros else self._middle)

    def round_into(self, matrix: Matrix, first_row: int, rows: Tensor) -> bool:
        layout, top, own_zeros = matrix.layout, self.farthest, "zeros" in matrix.layout.parts
        values = in_groups(rows, layout)
        low, high = values.amin(-1).clamp_(max=0), values.amax(-1).clamp_(min=0)
        steps = (high - low) / top if own_zeros else torch.maximum(high, -low) / (self._middle - 1)
        parts = {"scales": (scales := storable(steps, getattr(torch, layout.dtype)))}
        if own_zeros:
            parts["zeros"] = (-low / scales).round_().clamp_(0, top).to(torch.uint8)
        values.div_(scales.float()[..., None]).round_()
        values.add_(parts["zeros"][..., None].float() if own_zeros else self._middle)
        codes = values.clamp_(0, top).short().to(torch.uint8)  # faster than straight to bytes
        self.write(matrix, first_row, pack(codes.flatten(1)[:, : layout.columns], self.bits), **parts)
        return bool(scales.isfinite().all())
