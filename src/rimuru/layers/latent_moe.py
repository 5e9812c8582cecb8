"""Routed experts that work in a latent, beside a shared one that sees the whole width."""

from dataclasses import dataclass
from typing import Self

from rimuru.blocks.moe import LatentMoEBlock
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Residual
from rimuru.layers.batch import Batch
from rimuru.layers.moe import MoE
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site


@dataclass(frozen=True)
class LatentMoE:
    moe: MoE
    into: Dense
    out: Dense

    @classmethod
    def build(cls, block: LatentMoEBlock, site: Site) -> Self:
        own = site.weights
        return cls(MoE.build(block, site), own["latent_in"], own["latent_out"])

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        x, mlp = residual.normed, self.moe.shared
        assert mlp is not None
        latent, output = batch.linear(x, self.into), batch.scratch.take(x.dtype, *x.shape)

        def shared(rows: slice) -> None:
            mlp(batch, x[rows], out=output[rows])

        routed = Residual(batch.scratch.take(x.dtype, *latent.shape), latent, 1.0)
        self.moe.mix(batch, self.moe.router.logits(batch, x), routed, None, shared)
        # The projection is linear, so each rank applies it to its own part of the experts' sum.
        residual.add(output.add_(batch.linear(routed.hidden, self.out)))
