"""Grouped-query attention with RoPE."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rimuru.kernels.operands import Norm, Residual, Rotary
from rimuru.layers.batch import Batch


def rotary_table(positions: int, head_size: int, theta: float) -> Tensor:
    """See `Rotary.table`. Angles are formed in float32, as they were when the models were trained."""
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), dim=1)


@dataclass(frozen=True, kw_only=True)
class Attention:
    norm: Norm
    layer: int
    num_heads: int
    scale: float
    rotary: Rotary
    qkv: Tensor
    qkv_bias: Tensor | None
    out: Tensor
    out_bias: Tensor | None

    def __call__(self, batch: Batch, stream: Residual, next_norm: Norm) -> None:
        kv, rows = batch.kv[self.layer], len(stream.normed)
        attended = batch.scratch.take(self.qkv.dtype, rows, self.num_heads, kv.head_size)
        with batch.scratch.scope():
            qkv = batch.linear(stream.normed, self.qkv, self.qkv_bias).view(rows, -1, kv.head_size)
            batch.kernels.rope_and_store(qkv, batch.tokens, self.rotary, kv)
            batch.kernels.attend(
                qkv[:, : self.num_heads], batch.sequences, kv, self.scale, attended, batch.scratch
            )
        batch.kernels.add_norm(
            batch.linear(attended.view(rows, -1), self.out, self.out_bias), stream, next_norm
        )
