"""Builds a spec's blocks into layers over their weights, and runs them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rimuru.blocks.attention import AttentionBlock, Rope
from rimuru.blocks.block import Block
from rimuru.blocks.caches import PagedCache, StateCache, WindowCache
from rimuru.blocks.compressed_attention import CompressedAttentionBlock
from rimuru.blocks.latent_attention import LatentAttentionBlock
from rimuru.blocks.mlp import MlpBlock
from rimuru.blocks.moe import BranchedMoEBlock, LatentMoEBlock, MoEBlock
from rimuru.blocks.ngrams import NgramBlock
from rimuru.blocks.recurrent import GatedDeltaBlock, KimiDeltaBlock, Mamba2Block
from rimuru.blocks.residual import (
    GatedStreamsResidual,
    PreNormResidual,
    ResidualScheme,
    SandwichResidual,
    SinkhornStreamsResidual,
)
from rimuru.kernels.device_memory import DeviceMemory
from rimuru.kernels.native.row_reader import RowReader
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.attention import Attention
from rimuru.layers.batch import Batch
from rimuru.layers.compressed_attention import CompressedAttention
from rimuru.layers.draft_head import DraftInput
from rimuru.layers.latent_attention import LatentAttention
from rimuru.layers.latent_moe import LatentMoE
from rimuru.layers.linear import Linear
from rimuru.layers.mlp import PlainMLP
from rimuru.layers.moe import MoE
from rimuru.layers.ngrams import Ngrams
from rimuru.layers.recurrent import KimiDelta, Recurrent
from rimuru.layers.residual import PreNorm, Residuals, Start
from rimuru.layers.sandwich import BranchedMoE, SandwichNorm
from rimuru.layers.site import Site
from rimuru.layers.streams import GatedStreams, SinkhornStreams, Streams
from rimuru.models.rotary import rotary_table
from rimuru.models.spec import ModelSpec

Layer = (
    Attention
    | LatentAttention
    | CompressedAttention
    | Ngrams
    | Recurrent
    | PlainMLP
    | MoE
    | BranchedMoE
    | LatentMoE
)

_BUILDERS: dict[type[Block], Callable[[Any, Site], Layer]] = {
    AttentionBlock: Attention.build,
    LatentAttentionBlock: LatentAttention.build,
    CompressedAttentionBlock: CompressedAttention.build,
    NgramBlock: Ngrams.build,
    GatedDeltaBlock: Recurrent.build,
    KimiDeltaBlock: KimiDelta.build,
    Mamba2Block: Recurrent.build,
    MlpBlock: PlainMLP.build,
    MoEBlock: MoE.build,
    BranchedMoEBlock: BranchedMoE.build,
    LatentMoEBlock: LatentMoE.build,
}
_SCHEMES: dict[type[ResidualScheme], Callable[[Any, list[tuple[Block, Site]], Site], Start]] = {
    GatedStreamsResidual: GatedStreams.build,
    PreNormResidual: PreNorm.build,
    SandwichResidual: SandwichNorm.build,
    SinkhornStreamsResidual: SinkhornStreams.build,
}


def _sites(
    spec: ModelSpec,
    weights: Mapping[str, Any],
    angles: Callable[[Rope], Tensor],
    tables: Mapping[int, RowReader],
    max_positions: int,
) -> Iterator[tuple[Block, Site]]:
    kv_index = state_index = expert_layer = 0
    for number, block in spec.blocks():
        own = {name: weights[f"layers.{number}.{name}"] for name in spec.weights_of(number, block)}
        yield (
            block,
            Site(
                own,
                spec.norm_eps,
                angles,
                kv_index,
                state_index,
                expert_layer,
                tables.get(number),
                max_positions,
            ),
        )
        kinds = [type(each) for each in block.caches()]
        kv_index += kinds.count(PagedCache)
        state_index += StateCache in kinds or WindowCache in kinds
        expert_layer += isinstance(block, MoEBlock)


def _run(layers: list[Layer], batch: Batch, residual: Residuals) -> None:
    for layer in layers:
        with batch.scratch.scope():
            layer(batch, residual)


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Any],
        max_positions: int,
        linear: Linear,
        memory: DeviceMemory,
        tables: Mapping[int, RowReader],
    ) -> None:
        """`weights` are those of `spec.weights`: tensors, but for matrices, which are `Dense`.

        `tables` are those of `spec.ngram_blocks`.
        """
        self.spec, self.linear, self.tables = spec, linear, tables
        self._embedding = weights["embedding"]
        self._head = weights["embedding" if spec.tied_head else "head"]
        table, self.device = self._embedding, weights["final_norm"].device
        self.dtype = table.dtype if isinstance(table, Tensor) else getattr(torch, table[0].layout.dtype)
        angles = cache(lambda rope: memory.table(rotary_table(max_positions, *rope)))
        sites = list(_sites(spec, weights, angles, tables, max_positions))
        head = Site(weights, spec.norm_eps, angles, 0, 0, 0)
        self.max_positions, self.state_width = max_positions, spec.hidden_size
        if spec.drafts and spec.draft_head is not None:
            sites, drafting = sites[: -len(spec.layers[-1])], sites[-len(spec.layers[-1]) :]
            self._draft_input = DraftInput.build(spec.draft_head, first := drafting[0][1])
            self._draft_layers = [_BUILDERS[type(block)](block, site) for block, site in drafting]
            scheme = spec.draft_head.residual
            self._draft_start = _SCHEMES[type(scheme)](scheme, drafting, first)
            self.state_width *= scheme.streams
        self._layers = [_BUILDERS[type(block)](block, site) for block, site in sites]
        self._ngrams = [layer for layer in self._layers if isinstance(layer, Ngrams)]
        self._start = _SCHEMES[type(spec.residual)](spec.residual, sites, head)

    def forward(self, batch: Batch, out: Tensor) -> Tensor:
        """Leaves the final, normalised hidden states in `out` [T, hidden].

        Returns the states that a draft head reads, which last until the scratch drops what it has kept.
        """
        for ngrams in self._ngrams:
            ngrams.request_rows(batch)
        residual = self._start(batch, out, partial(self._embed, batch))
        _run(self._layers, batch, residual)
        if self.state_width > out.shape[1] and isinstance(residual, Streams):
            return batch.scratch.keep(out.dtype, len(out), self.state_width).copy_(
                residual.streams.flatten(1)
            )
        return out

    def write_draft_kv(self, batch: Batch, states: Tensor) -> None:
        """Each of the batch's tokens is the one that follows its row of `states`."""
        batch = replace(batch, caches_only=True)
        _run(self._draft_layers[:1], batch, self._begin_draft(batch, states))

    def draft(self, batch: Batch, states: Tensor) -> Tensor:
        """Runs the whole draft head, and replaces `states` with its own. Returns scratch for `logits`."""
        _run(self._draft_layers, batch, residual := self._begin_draft(batch, states))
        states.copy_(residual.streams.flatten(1) if isinstance(residual, Streams) else residual.normed)
        return residual.normed

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        self.linear(hidden, self._head, out=out)
        if self.spec.logit_cap is not None:
            self.linear.kernels.soft_cap(out, self.spec.logit_cap)
        return out if self.spec.logit_scale == 1 else out.mul_(self.spec.logit_scale)

    def _begin_draft(self, batch: Batch, states: Tensor) -> Residuals:
        normed = batch.scratch.take(states.dtype, len(states), self.spec.hidden_size)
        return self._draft_start(
            batch, normed, partial(self._draft_input, batch, partial(self._embed, batch), states)
        )

    def _embed(self, batch: Batch, start: Residual, norm: Norm) -> None:
        ids, table, scale = batch.tokens.ids, self._embedding, self.spec.embedding_scale
        if isinstance(table, Tensor):
            batch.kernels.embed(ids, batch.sampled, table, scale, start, norm)
        else:
            batch.kernels.quantised_rows(ids, batch.sampled, table[0], start.normed)
            batch.kernels.embed(None, batch.sampled, start.normed, scale, start, norm)
        for rows, embeddings in batch.images:
            own = start.normed[rows].zero_() if embeddings is None else start.normed[rows].copy_(embeddings)
            if batch.peers is not None:
                batch.peers.all_reduce_sum(own)
            batch.kernels.embed(None, batch.sampled, own, 1.0, start.rows(rows), norm)
