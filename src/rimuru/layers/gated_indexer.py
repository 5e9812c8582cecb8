"""GLM's indexer: it notes a step's keys under learned gates, and selects the tokens that each row sees."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.indexer import GatedIndexer
from rimuru.kernels.index_operands import KeyGates, SelectedTokens
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm
from rimuru.layers.batch import Batch
from rimuru.layers.site import Site

_KEY_EPS = 1e-6  # whatever rms_norm_eps says


@dataclass(frozen=True, kw_only=True)
class GatedSelector:
    shape: GatedIndexer
    index: int  # in `Batch.kv`
    state: int  # in `Batch.states`
    max_entries: int
    gates: KeyGates
    project: Dense
    to_queries: Dense

    @classmethod
    def build(cls, shape: GatedIndexer, site: Site) -> Self:
        """`site` is that of its attention block, whose latents come first."""
        own = site.weights
        return cls(
            shape=shape,
            index=site.kv_index + 1,
            state=site.state_index,
            max_entries=site.max_positions // shape.entry_tokens,
            gates=KeyGates(
                Norm(own["index_k_norm"], _KEY_EPS), own["index_k_bias"], own["index_gate_biases"]
            ),
            project=own["index_in"],
            to_queries=own["index_query"],
        )

    def __call__(self, batch: Batch, x: Tensor, query_latent: Tensor) -> SelectedTokens:
        """The result is scratch. Scores lack their constant factors, which change no order."""
        shape, scratch, rows = self.shape, batch.scratch, len(x)
        index, state = batch.kv[self.index], batch.states[self.state]
        entries = scratch.take(torch.int32, rows, shape.most_chosen + 1)
        selection = SelectedTokens(entries, scratch.take(torch.int32, rows), shape.entry_tokens)
        with scratch.scope():
            projected = batch.linear(
                x, self.project, out=batch.keep(x.dtype, rows, 2 * shape.size + shape.heads)
            )
            keys, weights = projected.tensor_split((2 * shape.size,), dim=1)
            pool = partial(
                batch.kernels.pool_gated_keys, keys, batch.tokens, gates=self.gates, state=state, index=index
            )
            for round_ in batch.rounds:
                pool(round_)
                batch.take_snapshots(round_, state)
            batch.on_accept(pool)
            query = batch.linear(query_latent, self.to_queries).view(rows, shape.heads, shape.size)
            batch.kernels.select_entries(
                query, batch.tokens, batch.sequences, index, self.max_entries, selection, scratch, weights
            )
        return selection
