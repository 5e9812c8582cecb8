"""Routers, which give each token its experts' ids and their weights."""

from dataclasses import dataclass

from torch import Tensor

from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Routing, Usage
from rimuru.layers.batch import Batch


@dataclass(frozen=True)
class SoftmaxRouter:
    weight: Dense
    bias: Tensor | None
    renormalise: bool

    def logits(self, batch: Batch, x: Tensor) -> Tensor:
        return batch.linear(x, self.weight, self.bias)

    def choose(self, batch: Batch, logits: Tensor, routing: Routing, usage: Usage) -> None:
        batch.kernels.route_softmax(logits, self.renormalise, routing, usage)
