"""Grouped-query attention with RoPE, over all earlier tokens or over a window of them."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from rimuru.blocks.attention import AttentionBlock
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Rotary, Window
from rimuru.layers.batch import Batch
from rimuru.layers.residual import PreNorm
from rimuru.layers.site import Site


@dataclass(frozen=True, kw_only=True)
class Attention:
    norm: Norm
    layer: int  # in `Batch.states` with a window, and otherwise in `Batch.kv`
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    gated: bool
    rotary: Rotary
    sinks: Tensor | None
    window: Window | None
    qkv: Dense
    qkv_bias: Tensor | None
    out: Dense
    out_bias: Tensor | None

    @classmethod
    def build(cls, block: AttentionBlock, site: Site) -> Self:
        own = site.weights
        head_norms = (site.norm(name) if block.qk_norm else None for name in ("q_norm", "k_norm"))
        return cls(
            norm=site.norm("attention_norm"),
            layer=site.kv_index if block.window is None else site.state_index,
            num_heads=block.heads,
            num_kv_heads=block.kv_heads,
            head_size=block.head_size,
            scale=block.scale,
            gated=block.gated,
            rotary=Rotary(site.angles(block.rope), *head_norms),
            sinks=own.get("sinks"),
            window=None if block.window is None else Window(block.window, block.scale, own.get("sinks")),
            qkv=own["qkv"],
            qkv_bias=own.get("qkv_bias"),
            out=own["attention_out"],
            out_bias=own.get("attention_out_bias"),
        )

    def __call__(self, batch: Batch, residual: PreNorm) -> None:
        rows = len(residual.normed)
        attended = batch.scratch.take(residual.normed.dtype, rows, self.num_heads, self.head_size)
        with batch.scratch.scope():
            qkv = batch.linear(residual.normed, self.qkv, self.qkv_bias).view(rows, -1, self.head_size)
            end = self.num_heads + 2 * self.num_kv_heads
            self._attend(batch, qkv[:, :end], attended)
            if self.gated:
                batch.kernels.sigmoid_gate(attended.view(rows, -1), qkv[:, end:].flatten(1))
        residual.add(batch.linear(attended.view(rows, -1), self.out, self.out_bias))

    def _attend(self, batch: Batch, qkv: Tensor, out: Tensor) -> None:
        kernels = batch.kernels
        if self.window is None:
            kv = batch.kv[self.layer]
            kernels.rope_and_store(qkv, batch.tokens, self.rotary, kv)
            kernels.attend(
                qkv[:, : self.num_heads], batch.sequences, kv, self.scale, out, batch.scratch, self.sinks
            )
            return
        kernels.rope(qkv, batch.tokens, self.rotary, self.num_kv_heads)
        for round_ in batch.rounds:
            kernels.attend_in_window(qkv, round_, self.window, batch.states[self.layer], out)
            batch.take_snapshots(round_, batch.states[self.layer])
