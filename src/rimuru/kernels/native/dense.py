"""Products with quantised matrices outside the experts, on the CPU back end (csrc/dense_job.h).

They use the experts' kernels, and so round as `ExpertWorkers` says. Each has its reference's signature.
"""

from functools import cache

import torch
from torch import Tensor

from rimuru.kernels.matrices import Matrix
from rimuru.kernels.native import library
from rimuru.kernels.native.page import projection
from rimuru.kernels.native.tensors import check_bytes, check_tensor, rows_of
from rimuru.kernels.scratch import Scratch

_projection = cache(projection)


def quantised_linear(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    _multiply(x.unsqueeze(1), matrix, bias, out, scratch)


def grouped_linear(x: Tensor, matrix: Matrix, out: Tensor, scratch: Scratch) -> None:
    _multiply(x, matrix, None, out.view(len(out), matrix.layout.rows), scratch)


def _multiply(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    """`x` is [T, group, columns], and `out` is [T, rows]."""
    layout, (tokens, groups, _) = matrix.layout, x.shape
    check_tensor("x", x, getattr(torch, layout.dtype), (tokens, groups, layout.columns))
    check_bytes("matrix", matrix.bytes, at_least=layout.nbytes)
    if bias is not None:
        check_tensor("bias", bias, x.dtype, (layout.rows,))
    if not tokens:
        return
    check_tensor("a row of out", out[tokens - 1], out.dtype, (layout.rows,))
    with scratch.scope():
        if layout.format.ordered:
            x = torch.index_select(x, 2, matrix.order, out=scratch.take(x.dtype, *x.shape))
        operands = rows_of(x), rows_of(bias), rows_of(out)
        product = library.CDenseProduct(
            _projection(layout, groups=groups), matrix.bytes.data_ptr(), *operands, tokens, groups
        )
        best = library.INSTRUCTION_SETS.index(library.instruction_sets()[0])
        if library.load().rimuru_multiply_dense(product, best, library.torch_team()) == library.NO_RESOURCES:
            raise MemoryError("the host has no memory left for a product with a quantised matrix")
