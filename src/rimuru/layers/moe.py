"""The Mixture-of-Experts block: a router, the routed experts, and any shared one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from rimuru.blocks.moe import MoEBlock
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch
from rimuru.layers.mlp import GatedMLP
from rimuru.layers.residual import Residuals
from rimuru.layers.router import Router, build_router
from rimuru.layers.site import Site

# Work on some rows that runs while their missing experts are served. Any result joins the experts' sum.
Meanwhile = Callable[[slice], Tensor | None]


@dataclass(frozen=True, kw_only=True)
class MoE:
    expert_layer: int  # counting only the layers that have experts
    router: Router
    shared: GatedMLP | None

    @classmethod
    def build(cls, block: MoEBlock, site: Site) -> Self:
        return cls(
            expert_layer=site.expert_layer,
            router=build_router(block.routing, site),
            shared=None if block.shared is None else GatedMLP.build(block.shared, site),
        )

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        def shared(rows: slice) -> Tensor | None:
            return None if self.shared is None else self.shared(batch, residual.normed[rows])

        logits = self.router.logits(batch, residual.normed)
        with residual.mixing() as (target, next_norm):
            self.mix(batch, logits, target, next_norm, shared)

    def mix(
        self, batch: Batch, logits: Tensor, target: Residual, next_norm: Norm | None, shared: Meanwhile
    ) -> None:
        """The experts read `target.normed`, and add to `target`, or without a norm overwrite it."""
        layer = self.expert_layer
        if batch.peers is not None:
            batch.peers.make_identical(logits)
        for rows in batch.experts.slices(len(logits)):
            part = target.rows(rows)
            with batch.scratch.scope():
                routing, usage = batch.experts.prepare_routing(layer, batch.tokens.use_weights[rows])
                self.router.choose(batch, logits[rows], routing, usage)
                mixture, placement = batch.experts.serve(layer, part.normed, routing)
                mixture = mixture._replace(shared=shared(rows))
                batch.experts.join()
                batch.kernels.combine(mixture, routing, placement, part, next_norm, usage.counters)
