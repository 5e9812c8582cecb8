"""Builds a spec's blocks into layers over their weights, and runs them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rimuru.blocks.attention import AttentionBlock, Rope
from rimuru.blocks.block import Block
from rimuru.blocks.caches import PagedCache, StateCache, WindowCache
from rimuru.blocks.mlp import MlpBlock
from rimuru.blocks.moe import BranchedMoEBlock, MoEBlock
from rimuru.blocks.ngrams import NgramBlock
from rimuru.blocks.recurrent import GatedDeltaBlock, Mamba2Block
from rimuru.blocks.residual import GatedStreamsResidual, PreNormResidual, ResidualScheme, SandwichResidual
from rimuru.kernels.device_memory import DeviceMemory
from rimuru.kernels.native.row_reader import RowReader
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.attention import Attention
from rimuru.layers.batch import Batch
from rimuru.layers.linear import Linear
from rimuru.layers.mlp import PlainMLP
from rimuru.layers.moe import MoE
from rimuru.layers.ngrams import Ngrams
from rimuru.layers.recurrent import Recurrent
from rimuru.layers.residual import PreNorm, Start
from rimuru.layers.sandwich import BranchedMoE, SandwichNorm
from rimuru.layers.site import Site
from rimuru.layers.streams import GatedStreams
from rimuru.models.rotary import rotary_table
from rimuru.models.spec import ModelSpec

Layer = Attention | Ngrams | Recurrent | PlainMLP | MoE | BranchedMoE

_BUILDERS: dict[type[Block], Callable[[Any, Site], Layer]] = {
    AttentionBlock: Attention.build,
    NgramBlock: Ngrams.build,
    GatedDeltaBlock: Recurrent.build,
    Mamba2Block: Recurrent.build,
    MlpBlock: PlainMLP.build,
    MoEBlock: MoE.build,
    BranchedMoEBlock: BranchedMoE.build,
}
_SCHEMES: dict[type[ResidualScheme], Callable[[Any, list[tuple[Block, Site]], Site], Start]] = {
    GatedStreamsResidual: GatedStreams.build,
    PreNormResidual: PreNorm.build,
    SandwichResidual: SandwichNorm.build,
}


def _sites(
    spec: ModelSpec,
    weights: Mapping[str, Any],
    angles: Callable[[Rope], Tensor],
    tables: Mapping[int, RowReader],
) -> Iterator[tuple[Block, Site]]:
    kv_index = state_index = expert_layer = 0
    for number, block in spec.blocks():
        own = {name: weights[f"layers.{number}.{name}"] for name in spec.weights_of(number, block)}
        yield block, Site(own, spec.norm_eps, angles, kv_index, state_index, expert_layer, tables.get(number))
        kinds = [type(each) for each in block.caches()]
        kv_index += kinds.count(PagedCache)
        state_index += StateCache in kinds or WindowCache in kinds
        expert_layer += isinstance(block, MoEBlock)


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
        sites = list(_sites(spec, weights, angles, tables))
        head = Site(weights, spec.norm_eps, angles, 0, 0, 0)
        self._layers = [_BUILDERS[type(block)](block, site) for block, site in sites]
        self._ngrams = [layer for layer in self._layers if isinstance(layer, Ngrams)]
        self._start = _SCHEMES[type(spec.residual)](spec.residual, sites, head)

    def forward(self, batch: Batch, out: Tensor) -> None:
        """Leaves the final, normalised hidden states in `out` [T, hidden]."""
        for ngrams in self._ngrams:
            ngrams.request_rows(batch)
        residual = self._start(batch, out, partial(self._embed, batch))
        for layer in self._layers:
            with batch.scratch.scope():
                layer(batch, residual)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        self.linear(hidden, self._head, out=out)
        if self.spec.logit_cap is not None:
            self.linear.kernels.soft_cap(out, self.spec.logit_cap)
        return out if self.spec.logit_scale == 1 else out.mul_(self.spec.logit_scale)

    def _embed(self, batch: Batch, start: Residual, norm: Norm) -> None:
        ids, table, scale = batch.tokens.ids, self._embedding, self.spec.embedding_scale
        if isinstance(table, Tensor):
            batch.kernels.embed(ids, batch.sampled, table, scale, start, norm)
        else:
            batch.kernels.quantised_rows(ids, batch.sampled, table[0], start.normed)
            batch.kernels.embed(None, batch.sampled, start.normed, scale, start, norm)
