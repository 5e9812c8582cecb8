"""The residual with a norm on either side of each block, and the MoE block whose branches have their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor

from rimuru.blocks.block import Block
from rimuru.blocks.moe import BranchedMoEBlock
from rimuru.blocks.residual import SandwichResidual
from rimuru.kernels.operands import Norm, Residual, Sandwich
from rimuru.layers.batch import Batch
from rimuru.layers.moe import MoE
from rimuru.layers.residual import Embed, Residuals, Start
from rimuru.layers.site import Site


class SandwichNorm:
    """An output's norms, its sum and the next block's norm are one kernel."""

    @classmethod
    def build(cls, scheme: SandwichResidual, blocks: Sequence[tuple[Block, Site]], head: Site) -> Start:
        norms = [site.norm(f"{block.part}_norm") for block, site in blocks]
        return partial(cls, [*norms, head.norm("final_norm")], [_sandwich(*each) for each in blocks])

    def __init__(
        self, norms: list[Norm], sandwiches: list[Sandwich], batch: Batch, normed: Tensor, embed: Embed
    ) -> None:
        self.normed, self.hidden = normed, batch.scratch.take(normed.dtype, *normed.shape)
        self._batch, self._residual = batch, Residual(self.hidden, normed, 1.0)
        self._steps = zip(sandwiches, norms[1:], strict=True)
        embed(self._residual, norms[0])

    def add(self, output: Tensor) -> None:
        """A block with branches gives both of their outputs, as [2, T, hidden]."""
        if self._batch.peers is not None:
            self._batch.peers.all_reduce_sum(output)
        sandwich, norm = next(self._steps)
        self._batch.kernels.add_normed(output, sandwich, self._residual, norm)

    @contextmanager
    def mixing(self) -> Iterator[tuple[Residual, None]]:
        part = self._batch.scratch.take(self.normed.dtype, *self.normed.shape)
        yield Residual(part, self.normed, 1.0), None
        self.add(part)


def _sandwich(block: Block, site: Site) -> Sandwich:
    own, is_branched = site.weights, isinstance(block, BranchedMoEBlock)
    gains = (own["shared_output_norm"], own["experts_output_norm"]) if is_branched else None
    return Sandwich(site.norm(f"{block.part}_output_norm"), gains, own.get("layer_scale"))


@dataclass(frozen=True)
class BranchedMoE:
    moe: MoE
    experts_norm: Norm
    router_gain: Tensor

    @classmethod
    def build(cls, block: BranchedMoEBlock, site: Site) -> Self:
        return cls(MoE.build(block, site), site.norm("experts_norm"), site.weights["router_norm"])

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        x, mlp = residual.normed, self.moe.shared
        assert isinstance(residual, SandwichNorm) and mlp is not None
        inputs, outputs = (batch.scratch.take(x.dtype, 2, *x.shape) for _ in range(2))
        batch.kernels.branch_norms(residual.hidden, self.experts_norm, self.router_gain, inputs)

        def dense_branch(rows: slice) -> None:
            mlp(batch, x[rows], out=outputs[0, rows])

        routed = Residual(outputs[1], inputs[0], 1.0)
        self.moe.mix(batch, self.moe.router.logits(batch, inputs[1]), routed, None, dense_branch)
        residual.add(outputs)
