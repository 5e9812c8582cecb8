"""DeepSeek-V4's attention. A request's window lies in a conv page, and unfinished entries in an SSM page."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.compressed_attention import CompressedAttentionBlock
from rimuru.kernels.compressed_operands import Compression, Entries, Ring
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Window
from rimuru.kernels.recurrent_operands import Round
from rimuru.layers.batch import Batch
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    shape: CompressedAttentionBlock
    kv_index: int  # of the entries in `Batch.kv`, which any index follows
    state_index: int
    max_positions: int
    frequencies: Tensor
    window: Window
    q_norm: Norm
    kv_norm: Norm
    compressions: tuple[Compression, ...]  # one for each paged cache
    latents: Dense
    compressor: Dense | None
    index_query: Dense | None
    query: Dense
    groups_out: Dense
    out: Dense

    @classmethod
    def build(cls, block: CompressedAttentionBlock, site: Site) -> Self:
        own, frequencies = site.weights, site.angles(block.rope)
        return cls(
            shape=block,
            kv_index=site.kv_index,
            state_index=site.state_index,
            max_positions=site.max_positions,
            frequencies=frequencies,
            window=Window(block.window, block.head_size**-0.5, own["sinks"]),
            q_norm=site.norm("q_norm"),
            kv_norm=site.norm("kv_norm"),
            compressions=tuple(
                Compression(own[f"{name}_bias"], site.norm(f"{name}_norm"), frequencies)
                for name in block.entry_sizes
            ),
            latents=own["latents"],
            compressor=own.get("compressor"),
            index_query=own.get("index_query"),
            query=own["query"],
            groups_out=own["groups_out"],
            out=own["attention_out"],
        )

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        x, shape, positions, scratch = residual.normed, self.shape, batch.tokens.positions, batch.scratch
        norm_and_rotate, out = batch.kernels.norm_and_rotate, scratch.take(x.dtype, *x.shape)
        with scratch.scope():
            both, low = (
                batch.linear(x, self.latents)[:, None],
                scratch.take(x.dtype, len(x), shape.query_rank),
            )
            raw, latents = both.split([shape.query_rank, shape.head_size], dim=2)
            norm_and_rotate(raw, self.q_norm.eps, self.q_norm.weight, None, positions, low[:, None])
            norm_and_rotate(
                latents, self.kv_norm.eps, self.kv_norm.weight, self.frequencies, positions, latents
            )
            entries = self._entries(batch, x, low)
            for round_ in batch.rounds:
                with scratch.scope():
                    self._run_round(batch, round_, low, latents[:, 0], entries, out)
        residual.add(out)

    def _run_round(
        self, batch: Batch, round_: Round, low: Tensor, latents: Tensor, entries: Entries | None, out: Tensor
    ) -> None:
        """Queries are eight times as wide as the residual, so only one round's exist at a time."""
        kernels, shape, scratch, count = batch.kernels, self.shape, batch.scratch, round_.tokens

        def own(values: Tensor) -> Tensor:
            if round_.packing is None:
                return values[:count]
            taken = scratch.take(values.dtype, count, *values.shape[1:])
            return torch.index_select(values, 0, round_.packing.rows, out=taken)

        positions, state = own(batch.tokens.positions), batch.states[self.state_index]
        ring = Ring(state.pool.view(low.dtype), state.conv_index, *shape.window_ring)
        heads = batch.linear(own(low), self.query).view(count, shape.heads, -1)
        kernels.norm_and_rotate(heads, self.q_norm.eps, None, self.frequencies, positions, heads)
        kernels.attend_compressed(
            heads, latents, batch.tokens, batch.sequences, round_, self.window, ring, entries, scratch
        )
        kernels.remember(latents, round_, ring)
        batch.take_snapshots(round_, state._replace(ssm_bytes=0))
        ends = heads[:, :, -shape.rope.rotated :]
        kernels.norm_and_rotate(ends, None, None, self.frequencies, positions, ends, backwards=True)
        grouped = scratch.take(low.dtype, count, shape.groups, shape.group_rank)
        batch.linear.grouped(heads.view(count, shape.groups, -1), self.groups_out, grouped)
        if round_.packing is None:
            batch.linear(grouped.flatten(1), self.out, out=out[:count])
        else:
            out[round_.packing.rows] = batch.linear(grouped.flatten(1), self.out)

    def _entries(self, batch: Batch, x: Tensor, low: Tensor) -> Entries | None:
        if self.compressor is None or self.shape.compressor is None:
            return None
        rows, length, selection = batch.linear(x, self.compressor), self.shape.compressor.entry_tokens, None
        self._compress(batch, rows)
        if self.index_query is not None and (indexer := self.shape.indexer) is not None:
            kernels, scratch, tokens = batch.kernels, batch.scratch, batch.tokens
            chosen = scratch.take(torch.int32, len(x), indexer.most_chosen + 1)
            selection = SelectedTokens(chosen, scratch.take(torch.int32, len(x)), length)
            with scratch.scope():
                query = batch.linear(low, self.index_query).view(len(x), indexer.heads, -1)
                kernels.norm_and_rotate(query, None, None, self.frequencies, tokens.positions, query)
                index, most = batch.kv[self.kv_index + 1], self.max_positions // length
                weights = rows[:, -indexer.heads :]
                kernels.select_entries(
                    query, tokens, batch.sequences, index, most, selection, scratch, weights
                )
        return Entries(batch.kv[self.kv_index], length, selection)

    def _compress(self, batch: Batch, rows: Tensor) -> None:
        """`rows` begin with each compression's values and gates."""
        state = batch.states[self.state_index]
        ring = Ring(state.pool.view(rows.dtype), state.ssm_index, *self.shape.compressor_ring)
        for round_ in batch.rounds:
            first = 0
            for rule, cache in zip(self.compressions, batch.kv[self.kv_index :], strict=False):
                own = ring._replace(values=ring.values[first:])
                columns = slice(first, first := first + 2 * rule.bias.shape[1])
                batch.kernels.compress(rows[:, columns], batch.tokens, round_, own, rule, cache)
            batch.kernels.remember(rows[:, :first], round_, ring)
            batch.take_snapshots(round_, state._replace(conv_bytes=0))
