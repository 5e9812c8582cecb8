"""The SwiGLU MLP: a block of its own, or the shared expert beside routed ones."""

from dataclasses import dataclass

from torch import Tensor

from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of


@dataclass(frozen=True)
class SwiGLU:
    gate_up: Dense
    down: Dense
    scale_row: Tensor | None = None  # a shared expert's gate

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        out = batch.scratch.take(x.dtype, *x.shape)
        with batch.scratch.scope():
            inner = batch.scratch.take(x.dtype, len(x), shape_of(self.down)[1])
            batch.kernels.swiglu(batch.linear(x, self.gate_up), x, self.scale_row, inner)
            return batch.linear(inner, self.down, out=out)


@dataclass(frozen=True, kw_only=True)
class PlainMLP:
    norm: Norm
    mlp: SwiGLU

    def __call__(self, batch: Batch, residual: Residual, next_norm: Norm) -> None:
        batch.add_norm(self.mlp(batch, residual.normed), residual, next_norm)
