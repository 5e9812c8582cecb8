"""Routers, which give each token its experts' ids and their weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rimuru.blocks.moe import SigmoidRouting, SoftmaxRouting
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import ExpertUses, Routing, SigmoidRule
from rimuru.layers.batch import Batch
from rimuru.layers.site import Site


@dataclass(frozen=True)
class SoftmaxRouter:
    weight: Dense
    bias: Tensor | None
    renormalise: bool
    expert_scales: Tensor | None

    def logits(self, batch: Batch, x: Tensor) -> Tensor:
        return batch.linear(x, self.weight, self.bias)

    def choose(self, batch: Batch, logits: Tensor, routing: Routing, usage: ExpertUses) -> None:
        batch.kernels.route_softmax(logits, self.renormalise, routing, usage, self.expert_scales)


@dataclass(frozen=True)
class SigmoidRouter:
    weight: Tensor  # float32
    rule: SigmoidRule

    def logits(self, batch: Batch, x: Tensor) -> Tensor:
        out = batch.scratch.take(torch.float32, len(x), len(self.weight))
        with batch.scratch.scope():
            return batch.linear(batch.scratch.take(torch.float32, *x.shape).copy_(x), self.weight, out=out)

    def choose(self, batch: Batch, logits: Tensor, routing: Routing, usage: ExpertUses) -> None:
        batch.kernels.route_sigmoid(logits, self.rule, routing, usage)


Router = SoftmaxRouter | SigmoidRouter


def build_router(routing: SoftmaxRouting | SigmoidRouting, site: Site) -> Router:
    own = site.weights
    if isinstance(routing, SoftmaxRouting):
        return SoftmaxRouter(
            own["router"], own.get("router_bias"), routing.renormalise, own.get("expert_scales")
        )
    rule = SigmoidRule(
        own["router_bias"], routing.groups, routing.kept_groups, routing.renormalise, routing.scale
    )
    return SigmoidRouter(own["router"], rule)
