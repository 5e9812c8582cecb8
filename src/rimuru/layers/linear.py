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
            self.kernels.linear(x, weight, bias, out, self.scratch)
            return out
        first = 0
        for part in weight:
            rows = slice(first, first := first + part.layout.rows)
            part_bias = None if bias is None else bias[rows]
            if part.layout.format.quantised:
                self.kernels.quantised_linear(x, part, part_bias, out[:, rows], self.scratch)
            else:
                self(x, part.values, part_bias, out[:, rows])
        return out

    def grouped(self, x: Tensor, weight: Dense, out: Tensor) -> None:
        """Both are [T, group, values]. The weight has each group's rows in turn, all in one format."""
        if isinstance(weight, Tensor):
            torch.bmm(x.transpose(0, 1), weight.unflatten(0, out.shape[1:]).mT, out=out.transpose(0, 1))
        else:
            (matrix,) = weight
            self.kernels.grouped_linear(x, matrix, out, self.scratch)
