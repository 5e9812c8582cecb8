"""Feed-forward blocks: a plain SwiGLU MLP, and routed experts with an optional shared one."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch


@dataclass(frozen=True)
class SwiGLU:
    gate_up: Tensor
    down: Tensor

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        out = batch.scratch.take(x.dtype, *x.shape)
        with batch.scratch.scope():
            gate, up = batch.linear(x, self.gate_up).chunk(2, dim=1)
            return torch.mm(F.silu(gate, inplace=True).mul_(up), self.down.T, out=out)


@dataclass(frozen=True, kw_only=True)
class PlainMLP:
    norm: Norm
    mlp: SwiGLU

    def __call__(self, batch: Batch, stream: Residual, next_norm: Norm) -> None:
        batch.kernels.add_norm(self.mlp(batch, stream.normed), stream, next_norm)


@dataclass(frozen=True, kw_only=True)
class RoutedMLP:
    norm: Norm
    expert_layer: int  # counting only the layers that have experts
    router: Tensor
    renormalise: bool
    shared: SwiGLU | None
    shared_gate: Tensor | None

    def __call__(self, batch: Batch, stream: Residual, next_norm: Norm) -> None:
        shared = None if self.shared is None else self.shared(batch, stream.normed)
        if shared is not None and self.shared_gate is not None:
            shared.mul_(batch.linear(stream.normed, self.shared_gate).sigmoid_())
        logits = batch.linear(stream.normed, self.router)
        batch.experts.mix(
            self.expert_layer, logits, batch.tokens.use_weights, self.renormalise, shared, stream, next_norm
        )
