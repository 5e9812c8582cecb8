"""The product with a dense weight, however it is stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rimuru.kernels.backend import Kernels
from rimuru.kernels.matrices import Dense
from rimuru.kernels.scratch import Scratch


def shape_of(weight: Dense) -> tuple[int, int]:
    if isinstance(weight, Tensor):
        return weight.shape[0], weight.shape[1]
    return sum(part.layout.rows for part in weight), weight[0].layout.columns


@dataclass(frozen=True)
class Linear:
    kernels: Kernels
    scratch: Scratch

    def __call__(
        self, x: Tensor, weight: Dense, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Without `out`, the result is scratch."""
        if out is None:
            out = self.scratch.take(x.dtype, len(x), shape_of(weight)[0])
        if isinstance(weight, Tensor):
            return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
        first = 0
        for part in weight:
            rows = slice(first, first := first + part.layout.rows)
            part_bias = None if bias is None else bias[rows]
            if part.layout.format.quantised:
                self.kernels.quantised_linear(x, part, part_bias, out[:, rows], self.scratch)
            else:
                self(x, part.values, part_bias, out[:, rows])
        return out
