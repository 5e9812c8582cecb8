"""Grouped-query attention with RoPE, over all earlier tokens or over a window of them."""

from dataclasses import dataclass

from torch import Tensor

from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Residual, Rotary, Window
from rimuru.layers.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Attention:
    norm: Norm
    layer: int  # counting only the layers with a window, or only those without
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    gated: bool
    rotary: Rotary
    sinks: Tensor | None
    window: Window | None
    qkv: Dense
    qkv_bias: Tensor | None
    out: Dense
    out_bias: Tensor | None

    def __call__(self, batch: Batch, residual: Residual, next_norm: Norm) -> None:
        rows = len(residual.normed)
        attended = batch.scratch.take(residual.normed.dtype, rows, self.num_heads, self.head_size)
        with batch.scratch.scope():
            qkv = batch.linear(residual.normed, self.qkv, self.qkv_bias).view(rows, -1, self.head_size)
            end = self.num_heads + 2 * self.num_kv_heads
            self._attend(batch, qkv[:, :end], attended)
            if self.gated:
                batch.kernels.sigmoid_gate(attended.view(rows, -1), qkv[:, end:].flatten(1))
        batch.add_norm(batch.linear(attended.view(rows, -1), self.out, self.out_bias), residual, next_norm)

    def _attend(self, batch: Batch, qkv: Tensor, out: Tensor) -> None:
        kernels = batch.kernels
        if self.window is None:
            kv = batch.kv[self.layer]
            kernels.rope_and_store(qkv, batch.tokens, self.rotary, kv)
            kernels.attend(
                qkv[:, : self.num_heads], batch.sequences, kv, self.scale, out, batch.scratch, self.sinks
            )
            return
        kernels.rope(qkv, batch.tokens, self.rotary, self.num_kv_heads)
        for round_ in batch.rounds:
            kernels.attend_in_window(qkv, round_, self.window, batch.states[self.layer], out)
            batch.take_snapshots(round_, batch.states[self.layer])
