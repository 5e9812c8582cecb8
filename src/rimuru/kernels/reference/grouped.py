"""The product with a block-diagonal matrix that is quantised."""

import torch
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.scratch import Scratch


def grouped_linear(x: Tensor, matrix: Matrix, out: Tensor, scratch: Scratch) -> None:
    """Both are [T, group, values] and contiguous. The matrix has each group's rows in turn."""
    out.copy_(torch.einsum("tgc,grc->tgr", x, dequantised(matrix).unflatten(0, out.shape[1:])))
