"""Gated DeltaNet and Mamba2, which differ only inside their kernels."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.recurrent import GatedDeltaBlock, RecurrentBlock
from rimuru.kernels.matrices import Dense
from rimuru.kernels.recurrent_operands import Heads, Recurrence, Round
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    layer: int  # in `Batch.states`
    recurrence: Recurrence
    project: Dense
    out: Dense

    @classmethod
    def build(cls, block: RecurrentBlock, site: Site) -> Self:
        own = site.weights
        recurrence = Recurrence(
            delta=isinstance(block, GatedDeltaBlock),
            key_heads=block.key_heads,
            value_heads=block.value_heads,
            key_size=block.key_size,
            value_size=block.value_size,
            conv=own["conv"].T.contiguous(),
            conv_bias=own.get("conv_bias"),
            decay_log=own["decay_log"],
            step_bias=own["step_bias"],
            skip=own.get("skip"),
            norm=site.norm("recurrent_norm"),
            sigmoid_gate=block.sigmoid_gate,
        )
        return cls(
            layer=site.state_index,
            recurrence=recurrence,
            project=own["recurrent_in"],
            out=own["recurrent_out"],
        )

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        gated = batch.scratch.take(residual.normed.dtype, len(residual.normed), shape_of(self.out)[1])
        with batch.scratch.scope():
            self.mix(batch, batch.linear(residual.normed, self.project), gated)
        residual.add(batch.linear(gated, self.out))

    def mix(self, batch: Batch, projected: Tensor, gated: Tensor) -> None:
        """All that lies between the two projections."""
        peers = None if self.recurrence.delta else batch.peers  # only Mamba2's norm spans every rank's heads
        squares = None if peers is None else batch.scratch.take(torch.float32, len(gated))
        for round_ in batch.rounds:
            with batch.scratch.scope():
                self._run(batch, round_, projected, gated, squares)
        if peers is not None and squares is not None:
            total = batch.scratch.take(torch.float32, len(gated)).copy_(squares)
            peers.all_reduce_sum(total)
            gated.mul_(squares.mul_(peers.size).div_(total).sqrt_()[:, None])

    def _run(
        self, batch: Batch, round_: Round, projected: Tensor, gated: Tensor, squares: Tensor | None
    ) -> None:
        layer, state, kernels = self.recurrence, batch.states[self.layer], batch.kernels
        keys, values = (layer.key_heads, layer.key_size), (layer.value_heads, layer.value_size)
        query, key, value, recalled = (
            batch.scratch.take(gated.dtype, round_.tokens, *shape) for shape in (keys, keys, values, values)
        )
        heads = Heads(query, key, value)
        kernels.convolve(projected, round_, layer, state, heads)
        kernels.recur(projected, heads, round_, layer, state, recalled, batch.scratch)
        kernels.gate_and_norm(projected, recalled, value, round_, layer, gated, squares)
        batch.take_snapshots(round_, state)
