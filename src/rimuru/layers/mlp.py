"""An MLP: a block of its own, or the shared expert beside routed ones."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from rimuru.blocks.mlp import MlpBlock
from rimuru.kernels.matrices import Dense
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site
from rimuru.quant.formats import Activation


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Dense
    down: Dense
    activation: Activation
    scale_row: Tensor | None = None  # a shared expert's gate

    @classmethod
    def build(cls, block: MlpBlock, site: Site) -> Self:
        own = site.weights
        return cls(own["mlp_gate_up"], own["mlp_down"], block.activation, own.get("shared_gate"))

    def __call__(self, batch: Batch, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = batch.scratch.take(x.dtype, *x.shape)
        with batch.scratch.scope():
            inner = batch.scratch.take(x.dtype, len(x), shape_of(self.down)[1])
            batch.kernels.activate(batch.linear(x, self.gate_up), self.activation, inner, x, self.scale_row)
            return batch.linear(inner, self.down, out=out)


@dataclass(frozen=True, kw_only=True)
class PlainMLP:
    mlp: GatedMLP

    @classmethod
    def build(cls, block: MlpBlock, site: Site) -> Self:
        return cls(mlp=GatedMLP.build(block, site))

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        residual.add(self.mlp(batch, residual.normed))
