"""Products with quantised matrices, and rows of them."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.reference.codecs import dequantised
from rimuru.kernels.reference.residual import token_ids
from rimuru.kernels.scratch import Scratch


def quantised_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    """`x` is contiguous. `out` may be some columns of a wider tensor."""
    out.copy_(F.linear(x, dequantised(matrix), bias))


def quantised_rows(ids: Tensor, sampled: Tensor, matrix: Matrix, out: Tensor) -> None:
    """An embedding's look-up."""
    known = token_ids(ids, sampled).to(matrix.bytes.device)
    rows = Matrix.empty(replace(matrix.layout, rows=len(ids)), matrix.bytes.device)
    for name, part in matrix.layout.parts.items():
        rows.part(name).copy_(matrix.part(name) if part.shared else matrix.part(name)[known])
    if matrix.layout.format.ordered:
        rows.order.copy_(matrix.order)
    out.copy_(dequantised(rows))
