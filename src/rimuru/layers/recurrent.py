"""Gated DeltaNet, KDA and Mamba2, which differ mostly inside their kernels."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.recurrent import KimiDeltaBlock, Mamba2Block, RecurrentBlock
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
    joint_norm: bool = False  # it spans every rank's heads

    @classmethod
    def build(cls, block: RecurrentBlock, site: Site) -> Self:
        own, grouped_norm = site.weights, isinstance(block, Mamba2Block) and block.grouped_norm
        recurrence = Recurrence(
            delta=not isinstance(block, Mamba2Block),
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
            norm_groups=block.key_heads if grouped_norm else 1,
            decay_floor=block.decay_floor if isinstance(block, KimiDeltaBlock) else None,
        )
        return cls(
            layer=site.state_index,
            recurrence=recurrence,
            project=own["recurrent_in"],
            out=own["recurrent_out"],
            joint_norm=not (recurrence.delta or grouped_norm),
        )

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        gated = batch.scratch.take(residual.normed.dtype, len(residual.normed), shape_of(self.out)[1])
        with batch.scratch.scope():
            self.mix(batch, self._project(batch, residual.normed), gated)
        residual.add(batch.linear(gated, self.out))

    def _project(self, batch: Batch, x: Tensor) -> Tensor:
        return batch.linear(x, self.project, out=batch.keep(x.dtype, len(x), shape_of(self.project)[0]))

    def mix(self, batch: Batch, projected: Tensor, gated: Tensor) -> None:
        """All that lies between the two projections."""
        peers = batch.peers if self.joint_norm else None
        squares = None if peers is None else batch.scratch.take(torch.float32, len(gated))
        for round_ in batch.rounds:
            with batch.scratch.scope():
                self._run(batch, round_, projected, gated, squares)
        batch.on_accept(partial(self._advance, batch, projected))
        if peers is not None and squares is not None:
            total = batch.scratch.take(torch.float32, len(gated)).copy_(squares)
            peers.all_reduce_sum(total)
            gated.mul_(squares.mul_(peers.size).div_(total).sqrt_()[:, None])

    def _run(
        self, batch: Batch, round_: Round, projected: Tensor, gated: Tensor, squares: Tensor | None
    ) -> None:
        recalled, value = self._advance(batch, projected, round_)
        batch.kernels.gate_and_norm(projected, recalled, value, round_, self.recurrence, gated, squares)
        batch.take_snapshots(round_, batch.states[self.layer])

    def _advance(self, batch: Batch, projected: Tensor, round_: Round) -> tuple[Tensor, Tensor]:
        """Returns what the state recalls for each token, and the conv's values."""
        layer, state, kernels = self.recurrence, batch.states[self.layer], batch.kernels
        keys, values = (layer.key_heads, layer.key_size), (layer.value_heads, layer.value_size)
        query, key, value, recalled = (
            batch.scratch.take(projected.dtype, round_.tokens, *shape)
            for shape in (keys, keys, values, values)
        )
        heads = Heads(query, key, value)
        kernels.convolve(projected, round_, layer, state, heads)
        kernels.recur(projected, heads, round_, layer, state, recalled, batch.scratch)
        return recalled, value


@dataclass(frozen=True, kw_only=True)
class KimiDelta(Recurrent):
    gates: Tensor | None = None  # [output gate or step, value, rank]

    @classmethod
    def build(cls, block: RecurrentBlock, site: Site) -> Self:
        return replace(
            super().build(block, site), gates=site.weights["recurrent_gates"].unflatten(0, (2, -1))
        )

    def _project(self, batch: Batch, x: Tensor) -> Tensor:
        """The first product begins with both gates' narrow inputs, and the second appends the gates."""
        assert self.gates is not None
        (_, width, rank), first = self.gates.shape, shape_of(self.project)[0]
        projected = batch.keep(x.dtype, len(x), first + 2 * width)
        batch.linear(x, self.project, out=projected[:, :first])
        narrow, wide = (
            part.unflatten(1, (2, -1)) for part in (projected[:, : 2 * rank], projected[:, first:])
        )
        batch.kernels.multiply_heads(narrow, self.gates.mT, wide)
        return projected[:, 2 * rank :]
