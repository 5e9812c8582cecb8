"""Routers, which give each token its experts' ids and their weights."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.moe import AnyRouting, HashRouting, SoftmaxRouting
from rimuru.errors import StartupError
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
        return batch.linear(x, self.weight, out=batch.scratch.take(torch.float32, len(x), len(self.weight)))

    def choose(self, batch: Batch, logits: Tensor, routing: Routing, usage: ExpertUses) -> None:
        batch.kernels.route_sigmoid(logits, self.rule, routing, usage)


@dataclass(frozen=True)
class HashRouter(SigmoidRouter):
    """Its logits are scores already, which are zero for the experts that the table does not list."""

    table: Tensor

    @classmethod
    def build(cls, routing: HashRouting, site: Site) -> Self:
        weight, table = site.weights["router"], site.weights["token_experts"]
        if not 0 <= table.min() <= table.max() < len(weight):
            raise StartupError(
                f"a table of tokens' experts (tid2eid) lists one that is not among the {len(weight)} there "
                "are: use an intact copy of the model, or one whose tables were pruned with its experts"
            )
        return cls(weight, SigmoidRule(None, 1, 1, True, routing.scale, "none"), table)

    def logits(self, batch: Batch, x: Tensor) -> Tensor:
        scores = super().logits(batch, x)
        batch.kernels.score_listed(scores, batch.tokens.ids, batch.sampled, self.table)
        return scores


Router = SoftmaxRouter | SigmoidRouter


def build_router(routing: AnyRouting, site: Site) -> Router:
    own = site.weights
    if isinstance(routing, SoftmaxRouting):
        return SoftmaxRouter(
            own["router"], own.get("router_bias"), routing.renormalise, own.get("expert_scales")
        )
    if isinstance(routing, HashRouting):
        return HashRouter.build(routing, site)
    rule = SigmoidRule(
        own["router_bias"],
        routing.groups,
        routing.kept_groups,
        routing.renormalise,
        routing.scale,
        routing.scoring,
    )
    return SigmoidRouter(own["router"], rule)
