"""Products with plain dense matrices."""

import torch
from torch import Tensor

from rimuru.kernels.scratch import Scratch


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    """In the type of `weight`, which no kernel of the pass may write.

    `x` and `out` may be some columns of wider tensors.
    """
    with scratch.scope():
        if x.dtype != weight.dtype:
            x = scratch.take(weight.dtype, *x.shape).copy_(x)
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
