"""Grouped-query attention with RoPE."""

from dataclasses import dataclass

from torch import Tensor

from rimuru.kernels.operands import Norm, Residual, Rotary
from rimuru.layers.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Attention:
    norm: Norm
    layer: int  # counting only the attention layers
    num_heads: int
    scale: float
    gated: bool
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
            end = self.num_heads + 2 * kv.num_kv_heads
            batch.kernels.rope_and_store(qkv[:, :end], batch.tokens, self.rotary, kv)
            batch.kernels.attend(
                qkv[:, : self.num_heads], batch.sequences, kv, self.scale, attended, batch.scratch
            )
            if self.gated:
                batch.kernels.sigmoid_gate(attended.view(rows, -1), qkv[:, end:].flatten(1))
        batch.kernels.add_norm(
            batch.linear(attended.view(rows, -1), self.out, self.out_bias), stream, next_norm
        )
