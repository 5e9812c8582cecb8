"""The Mixture-of-Experts block: a router, the routed experts, and any shared one."""

from dataclasses import dataclass

from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch
from rimuru.layers.mlp import SwiGLU
from rimuru.layers.router import SoftmaxRouter


@dataclass(frozen=True, kw_only=True)
class MoE:
    norm: Norm
    expert_layer: int  # counting only the layers that have experts
    router: SoftmaxRouter
    shared: SwiGLU | None

    def __call__(self, batch: Batch, residual: Residual, next_norm: Norm) -> None:
        x, layer = residual.normed, self.expert_layer
        shared = None if self.shared is None else self.shared(batch, x)
        logits = self.router.logits(batch, x)
        target = residual
        if batch.peers is not None:
            batch.peers.make_identical(logits)
            # Added to a residual of zeros, every lane's outputs make this rank's part. Its norm goes unused.
            target = Residual(batch.scratch.take(x.dtype, *x.shape).zero_(), x, 1.0)
        for rows in batch.experts.slices(len(x)):
            part = target.rows(rows)
            with batch.scratch.scope():
                routing, usage = batch.experts.prepare_routing(layer, batch.tokens.use_weights[rows])
                self.router.choose(batch, logits[rows], routing, usage)
                mixture, placement = batch.experts.serve(layer, part.normed, routing)
                if shared is not None:
                    mixture = mixture._replace(shared=shared[rows])
                batch.kernels.combine(mixture, routing, placement, part, next_norm, usage.counters)
        if target is not residual:
            batch.add_norm(target.hidden, residual, next_norm)
