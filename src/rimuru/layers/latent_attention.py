"""Multi-head latent attention, in two forms that give the same result.

Decoding absorbs the expansion into the query and the output, and so reads the latents as they lie. That takes
two to three times the arithmetic for each pair of tokens, so a long prompt expands its context instead.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.latent_attention import LatentAttentionBlock
from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.latent_operands import Absorbed, Expanded, Tails
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, PromptRows
from rimuru.layers.batch import Batch
from rimuru.layers.gated_indexer import GatedSelector
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site

# A prompt expands if it has the rows to repay the expansion, and the pairs to repay launches of its own.
_LEAST_ROWS, _LEAST_PAIRS = 96, 1 << 18
# These bound the activations: the rows absorbed at a time, and the values expanded at a time.
_ABSORBED_ROWS, _EXPANDED_VALUES = 512, 1 << 26


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    layer: int  # in `Batch.kv`
    scale: float
    tails: Tails
    query_norm: Norm | None
    norm: Norm
    down: Dense
    query_up: Dense | None
    to_keys: Tensor  # [head, key size, rank]
    to_values: Tensor  # [head, value size, rank]
    out: Dense
    indexer: GatedSelector | None

    @classmethod
    def build(cls, block: LatentAttentionBlock, site: Site) -> Self:
        own = site.weights
        return cls(
            layer=site.kv_index,
            scale=block.scale,
            tails=Tails(site.angles(block.rope), block.interleaved),
            query_norm=None if block.query_rank is None else Norm(own["query_norm"], block.norm_eps),
            norm=Norm(own["latent_norm"], block.norm_eps),
            down=own["qkv"],
            query_up=own.get("query_up"),
            to_keys=own["latent_keys"].view(block.heads, block.key_size, block.rank),
            to_values=own["latent_values"].view(block.heads, block.value_size, block.rank),
            out=own["attention_out"],
            indexer=None if block.indexer is None else GatedSelector.build(block.indexer, site),
        )

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        x, kv = residual.normed, batch.kv[self.layer]
        attended = batch.scratch.take(x.dtype, len(x), *self.to_values.shape[:2])
        with batch.scratch.scope():
            projected = batch.linear(x, self.down)
            query = projected[:, : -kv.head_size]
            if self.query_up is not None:
                query = batch.scratch.take(x.dtype, *query.shape)
            batch.kernels.store_latents(
                projected, batch.tokens, self.query_norm, self.norm, self.tails, kv, query
            )
            selection = None if self.indexer is None else self.indexer(batch, x, query)
            if batch.caches_only:
                return
            if self.query_up is not None:
                query = batch.linear(query, self.query_up)
            query, done = query.unflatten(1, (len(self.to_keys), -1)), 0
            for prompt in batch.prompts if selection is None else ():  # rows that select share no context
                if len(prompt.rows) >= max(_LEAST_ROWS, _LEAST_PAIRS / prompt.length):
                    self._absorb(batch, range(done, prompt.rows.start), query, None, attended)
                    self._expand(batch, prompt, query, attended)
                    done = prompt.rows.stop
            self._absorb(batch, range(done, len(x)), query, selection, attended)
        residual.add(batch.linear(attended.flatten(1), self.out))

    def _absorb(
        self, batch: Batch, rows: range, query: Tensor, selection: SelectedTokens | None, out: Tensor
    ) -> None:
        (heads, size, rank), scratch, kv = self.to_keys.shape, batch.scratch, batch.kv[self.layer]
        for first in rows[::_ABSORBED_ROWS]:
            part = slice(first, min(first + _ABSORBED_ROWS, rows.stop))
            with scratch.scope():
                latents, mixed = (scratch.take(out.dtype, part.stop - first, heads, rank) for _ in range(2))
                batch.kernels.multiply_heads(query[part, :, :size], self.to_keys, latents)
                absorbed = Absorbed(first, latents, query[part, :, size:])
                batch.kernels.attend_latents(
                    absorbed,
                    batch.tokens,
                    batch.sequences,
                    selection,
                    self.tails,
                    kv,
                    self.scale,
                    mixed,
                    scratch,
                )
                batch.kernels.multiply_heads(mixed, self.to_values.mT, out[part])

    def _expand(self, batch: Batch, prompt: PromptRows, query: Tensor, out: Tensor) -> None:
        (heads, _, rank), scratch, kv = self.to_keys.shape, batch.scratch, batch.kv[self.layer]
        rows, matrices = slice(prompt.rows.start, prompt.rows.stop), (self.to_keys, self.to_values)
        most = 1 << (_EXPANDED_VALUES // sum(heads * each.shape[1] for each in matrices)).bit_length() - 1
        most = min(most, len(self.tails.table))
        with scratch.scope():
            # Sized whatever the length, so that the warm-up meets the peak.
            entries = scratch.take(out.dtype, most, kv.head_size)
            keys, values = (scratch.take(out.dtype, most, *each.shape[:2]) for each in matrices)
            log_totals = scratch.take(torch.float32, len(prompt.rows), heads)
            for first in range(0, prompt.length, most):
                used = slice(prompt.length - first)
                batch.kernels.gather_latents(batch.sequences, prompt.sequence, first, kv, entries[used])
                for matrix, expanded in zip(matrices, (keys, values), strict=True):
                    batch.linear(entries[used, :rank], matrix.flatten(0, 1), out=expanded[used].flatten(1))
                run = Expanded(first, keys[used], entries[used, rank:], values[used])
                batch.kernels.attend_expanded(
                    query[rows],
                    prompt.length - len(prompt.rows),
                    run,
                    self.tails,
                    self.scale,
                    out[rows],
                    log_totals,
                )
