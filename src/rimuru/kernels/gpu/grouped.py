"""The product with a block-diagonal matrix that is quantised, for all groups in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import blocks
from rimuru.kernels.gpu.overlap import overlapped, wait_then_admit
from rimuru.kernels.gpu.quantised import quantised_product, reading
from rimuru.kernels.gpu.tiles import linear_tile, quantised_expert_tile
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.scratch import Scratch


@overlapped
@triton.jit(do_not_specialize=["tokens"])
def _grouped_linear(
    inputs: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_then_admit()
    row, group = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(2)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    own, live = token * GROUPS + group, token < tokens
    result = quantised_product(inputs + own * WALK.columns, live, matrix, group * N + row % N, WALK, READ)
    tl.store(out + own[:, None] * N + row[None, :], result, mask=live[:, None] & (row < N)[None, :])


def grouped_linear(x: Tensor, matrix: Matrix, out: Tensor, scratch: Scratch) -> None:
    (tokens, groups, rows), layout = out.shape, matrix.layout
    tile = linear_tile(tokens, x.dtype, layout) or quantised_expert_tile(tokens, x.dtype, layout)
    with scratch.scope():
        if layout.format.ordered:
            x = torch.index_select(x, 2, matrix.order, out=scratch.take(x.dtype, *x.shape))
        _grouped_linear[(blocks(rows, tile.n), blocks(tokens, tile.m), groups)](
            x, matrix.bytes, out, tokens, groups, rows, *reading(layout, tile), tile.m, tile.n, **tile.options
        )
