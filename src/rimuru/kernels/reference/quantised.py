"""Products with quantised matrices."""

import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.scratch import Scratch


def quantised_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    """`x` is contiguous. `out` may be some columns of a wider tensor."""
    out.copy_(F.linear(x, dequantised(matrix), bias))
