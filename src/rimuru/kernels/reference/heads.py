"""The product of each head with a plain matrix of its own."""

import torch
from torch import Tensor


def multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """[T, head, in] by [head, in, out]. A head's values lie together in `x` and in `out`."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
