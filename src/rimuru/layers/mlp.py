"""The SwiGLU MLP: a block of its own, or the shared expert beside routed ones."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from rimuru.blocks.mlp import MlpBlock
from rimuru.kernels.matrices import Dense
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site


@dataclass(frozen=True)
class SwiGLU:
    gate_up: Dense
    down: Dense
    scale_row: Tensor | None = None  # a shared expert's gate

    @classmethod
    def build(cls, site: Site) -> Self:
        return cls(site.weights["mlp_gate_up"], site.weights["mlp_down"], site.weights.get("shared_gate"))

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        out = batch.scratch.take(x.dtype, *x.shape)
        with batch.scratch.scope():
            inner = batch.scratch.take(x.dtype, len(x), shape_of(self.down)[1])
            batch.kernels.swiglu(batch.linear(x, self.gate_up), x, self.scale_row, inner)
            return batch.linear(inner, self.down, out=out)


@dataclass(frozen=True, kw_only=True)
class PlainMLP:
    mlp: SwiGLU

    @classmethod
    def build(cls, block: MlpBlock, site: Site) -> Self:
        return cls(mlp=SwiGLU.build(site))

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        residual.add(self.mlp(batch, residual.normed))
