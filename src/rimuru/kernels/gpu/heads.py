"""The product of each head with a plain matrix of its own, for a few tokens. More go to cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import block_size, blocks
from rimuru.kernels.gpu.overlap import admit_next, await_earlier, overlapped
from rimuru.kernels.reference import heads as reference

_MOST_TOKENS, _MOST_INPUTS = 16, 512
_TILE_VALUES = 1 << 13  # of the matrix, which a program holds before its inputs are ready


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    MATRIX_HEAD: tl.constexpr,
    MATRIX_IN: tl.constexpr,
    MATRIX_OUT: tl.constexpr,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    admit_next()
    head, token, k = tl.program_id(1), tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_K)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    cells = matrices + head * MATRIX_HEAD + k[:, None] * MATRIX_IN + n * MATRIX_OUT
    weights = tl.load(cells, mask=(k < INPUTS)[:, None] & (n < OUTPUTS), other=0.0)
    await_earlier()
    live = (token < tokens) & (k < INPUTS)[None, :]
    inputs = tl.load(x + token * X_ROW + head * X_HEAD + k[None, :], mask=live, other=0.0)
    result = tl.dot(inputs, weights, input_precision="ieee")
    tl.store(out + token * OUT_ROW + head * OUT_HEAD + n, result, mask=(token < tokens) & (n < OUTPUTS))


def multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    heads, inputs, outputs = matrices.shape
    if len(x) > _MOST_TOKENS or inputs > _MOST_INPUTS or x.itemsize > 2:
        reference.multiply_heads(x, matrices, out)
        return
    depth = block_size(max(inputs, 16))
    columns = min(_TILE_VALUES // depth, block_size(max(outputs, 16)))
    _multiply_heads[(blocks(outputs, columns), heads)](
        x, matrices, out, len(x), *x.stride()[:2], *matrices.stride(), *out.stride()[:2], inputs, outputs,
        _MOST_TOKENS, depth, columns,
    )  # fmt: skip
