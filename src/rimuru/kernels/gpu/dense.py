"""Products of a few tokens with plain dense matrices. More tokens go to cuBLAS."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from rimuru.kernels.gpu.held import held_linear, plain_walk, plain_weights
from rimuru.kernels.gpu.quantised import tiled_linear
from rimuru.kernels.gpu.tiles import dense_tile
from rimuru.kernels.reference import dense as reference
from rimuru.kernels.scratch import Scratch
from rimuru.quant.formats import PLAIN, MatrixLayout

_MOST_TOKENS = 32


@cache
def _layout(shape: torch.Size, dtype: torch.dtype) -> MatrixLayout:
    return MatrixLayout(PLAIN, shape[0], shape[1], str(dtype).removeprefix("torch."))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, scratch: Scratch) -> None:
    if (
        0 < len(x) <= _MOST_TOKENS
        and weight.is_contiguous()
        and x.stride() == (x.shape[1], 1)
        and out.stride(1) == 1
    ):
        layout = _layout(weight.shape, weight.dtype)
        if held_linear(x, weight, layout, bias, out):
            return
        if x.dtype == weight.dtype and (tile := dense_tile(len(x), layout)):
            walk = replace(plain_walk(layout.columns, tile.k), splits=tile.splits)
            tiled_linear(x, weight, bias, out, walk, plain_weights, tile)
            return
    reference.linear(x, weight, bias, out, scratch)
