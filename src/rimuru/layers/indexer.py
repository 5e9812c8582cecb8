"""An indexer: it notes a step's keys, and selects the tokens that each row attends to."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.attention import Rope
from rimuru.blocks.indexer import MeanIndexer
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Rotary
from rimuru.kernels.recurrent_operands import Round
from rimuru.layers.batch import Batch
from rimuru.layers.site import Site


@dataclass(frozen=True, kw_only=True)
class Indexer:
    shape: MeanIndexer
    index: int  # in `Batch.kv`
    state: int  # in `Batch.states`
    rotary: Rotary
    project: Dense

    @classmethod
    def build(cls, shape: MeanIndexer, rope: Rope, site: Site) -> Self:
        """`site` is that of its attention block, whose own keys and values come first."""
        rotary = Rotary(site.angles(rope), site.norm("index_q_norm"), site.norm("index_k_norm"))
        project = site.weights["index_qk"]
        return cls(
            shape=shape, index=site.kv_index + 1, state=site.state_index, rotary=rotary, project=project
        )

    def __call__(self, batch: Batch, x: Tensor) -> SelectedTokens:
        """The result is scratch."""
        kernels, scratch, size = batch.kernels, batch.scratch, self.shape.entry_tokens
        index, state = batch.kv[self.index], batch.states[self.state]
        entries = scratch.take(torch.int32, len(x), self.shape.most_chosen + 1)
        selection = SelectedTokens(entries, scratch.take(torch.int32, len(x)), size)
        with scratch.scope():
            heads = batch.keep(x.dtype, len(x), self.shape.heads + 1, self.shape.size)
            batch.linear(x, self.project, out=heads.flatten(1))
            query, keys = heads[:, :-1], heads[:, -1]

            def pool(round_: Round) -> None:
                kernels.pool_keys(keys, batch.tokens, round_, self.rotary, size, state, index)

            for round_ in batch.rounds:
                pool(round_)
                batch.take_snapshots(round_, state)
            batch.on_accept(pool)
            kernels.rope(query, batch.tokens, self.rotary, 0)
            most = len(self.rotary.table) // size
            kernels.select_entries(query, batch.tokens, batch.sequences, index, most, selection, scratch)
        return selection
