"""Grouped-query attention with RoPE, over all earlier tokens or over a window of them."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rimuru.blocks.attention import AttentionBlock, Proportional
from rimuru.blocks.caches import WINDOW_PAGE_TOKENS
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Rotary, Window
from rimuru.layers.batch import Batch
from rimuru.layers.indexer import Indexer
from rimuru.layers.linear import shape_of
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site

logger = logging.getLogger(__name__)


class KVScales(NamedTuple):
    """An FP8 cache holds keys and values divided by their scales. Queries and outputs make up for that."""

    factors: Tensor  # see `Rotary`
    output: Tensor  # [head, 1]

    @classmethod
    def of(cls, stored: Tensor, heads: int) -> Self:
        """`stored` has each KV head's scale for keys, then those for values."""
        usable = (stored > 1e-30) & (stored < 1e30)
        if not usable.all():
            logger.warning("A layer's k_scale or v_scale is not a positive number, so 1 takes its place")
        scales = stored.where(usable, 1.0)
        keys, values = scales.view(2, -1).repeat_interleave(2 * heads // len(scales), dim=1)
        return cls(torch.cat((keys, 1 / scales)), values[:, None])


@dataclass(frozen=True, kw_only=True)
class Attention:
    layer: int  # in `Batch.states` with a window, and otherwise in `Batch.kv`
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    gated: bool
    joint_norm: Norm | None
    rotary: Rotary
    sinks: Tensor | None
    window: Window | None
    kv_scales: KVScales | None
    indexer: Indexer | None
    qkv: Dense
    qkv_bias: Tensor | None
    out: Dense
    out_bias: Tensor | None

    @classmethod
    def build(cls, block: AttentionBlock, site: Site) -> Self:
        own = site.weights
        q_norm, k_norm = (site.norm(name) if block.qk_norm else None for name in ("q_norm", "k_norm"))
        spread = isinstance(block.rope.scaling, Proportional)
        page_tokens = WINDOW_PAGE_TOKENS if block.window_grows else 0
        return cls(
            layer=site.kv_index if block.window is None else site.state_index,
            num_heads=block.heads,
            num_kv_heads=block.kv_heads,
            head_size=block.head_size,
            scale=block.scale,
            gated=block.gated,
            joint_norm=site.norm("joint_norm") if block.joint_norm else None,
            rotary=Rotary(site.angles(block.rope), q_norm, k_norm, v_norm=block.value_norm, spread=spread),
            sinks=own.get("sinks"),
            window=None
            if block.window is None
            else Window(block.window, block.scale, own.get("sinks"), page_tokens),
            kv_scales=KVScales.of(own["kv_scales"], block.heads) if block.kv_scales else None,
            indexer=None if block.indexer is None else Indexer.build(block.indexer, block.rope, site),
            qkv=own["qkv"],
            qkv_bias=own.get("qkv_bias"),
            out=own["attention_out"],
            out_bias=own.get("attention_out_bias"),
        )

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        rows = len(residual.normed)
        attended = batch.scratch.take(residual.normed.dtype, rows, self.num_heads, self.head_size)
        with batch.scratch.scope():
            kept = None if self.window is None else batch.keep(attended.dtype, rows, shape_of(self.qkv)[0])
            qkv = batch.linear(residual.normed, self.qkv, self.qkv_bias, kept).view(rows, -1, self.head_size)
            end = self.num_heads + 2 * self.num_kv_heads
            if self.joint_norm is not None:
                self._norm_jointly(batch, qkv[:, : end - self.num_kv_heads].flatten(1), self.joint_norm)
            self._attend(batch, residual.normed, qkv[:, :end], attended)
            if batch.caches_only:
                return
            if self.gated:
                batch.kernels.sigmoid_gate(attended.view(rows, -1), qkv[:, end:].flatten(1))
        residual.add(batch.linear(attended.view(rows, -1), self.out, self.out_bias))

    def _norm_jointly(self, batch: Batch, qk: Tensor, norm: Norm) -> None:
        """Ranks hold equal shares, and repeat all heads equally often, so their means can be averaged."""
        queries, means = self.num_heads * self.head_size, batch.scratch.take(torch.float32, len(qk), 2)
        batch.kernels.mean_squares(qk, queries, 1 if batch.peers is None else batch.peers.size, means)
        if batch.peers is not None:
            batch.peers.all_reduce_sum(means)
        batch.kernels.norm_by_means(qk, queries, means, norm)

    def _attend(self, batch: Batch, x: Tensor, qkv: Tensor, out: Tensor) -> None:
        kernels = batch.kernels
        if self.window is None:
            kv = batch.kv[self.layer]
            scales = self.kv_scales if kv.values.dtype == torch.uint8 else None
            rotary = self.rotary if scales is None else self.rotary._replace(factors=scales.factors)
            kernels.rope_and_store(qkv, batch.tokens, rotary, kv)
            if batch.caches_only and self.indexer is None:
                return
            query = qkv[:, : self.num_heads]
            if self.indexer is None:
                kernels.attend(query, batch.sequences, kv, self.scale, out, batch.scratch, self.sinks)
            else:
                selection = self.indexer(batch, x)
                kernels.attend_selected(query, batch.sequences, selection, kv, self.scale, out, batch.scratch)
            if scales is not None:
                out.mul_(scales.output)
            return
        kernels.rope(qkv, batch.tokens, self.rotary, self.num_kv_heads)
        window, state = self.window._replace(ahead=batch.tokens.ahead), batch.states[self.layer]
        for round_ in batch.rounds:
            kernels.attend_in_window(qkv, round_, window, state, out, batch.scratch)
            batch.take_snapshots(round_, state)
        batch.on_accept(partial(kernels.fill_window, qkv, self.num_heads, window=window, state=state))
