"""Feed-forward blocks: a plain SwiGLU MLP, and routed experts with an optional shared one."""

from dataclasses import dataclass

from torch import Tensor

from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of


@dataclass(frozen=True)
class SwiGLU:
    gate_up: Dense
    down: Dense
    scale_row: Tensor | None = None  # a shared expert's gate

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        out = batch.scratch.take(x.dtype, *x.shape)
        with batch.scratch.scope():
            inner = batch.scratch.take(x.dtype, len(x), shape_of(self.down)[1])
            batch.kernels.swiglu(batch.linear(x, self.gate_up), x, self.scale_row, inner)
            return batch.linear(inner, self.down, out=out)


@dataclass(frozen=True, kw_only=True)
class PlainMLP:
    norm: Norm
    mlp: SwiGLU

    def __call__(self, batch: Batch, residual: Residual, next_norm: Norm) -> None:
        batch.add_norm(self.mlp(batch, residual.normed), residual, next_norm)


@dataclass(frozen=True, kw_only=True)
class RoutedMLP:
    norm: Norm
    expert_layer: int  # counting only the layers that have experts
    router: Dense
    router_bias: Tensor | None
    renormalise: bool
    shared: SwiGLU | None

    def __call__(self, batch: Batch, residual: Residual, next_norm: Norm) -> None:
        shared = None if self.shared is None else self.shared(batch, residual.normed)
        logits = batch.linear(residual.normed, self.router, self.router_bias)
        target = residual
        if batch.peers is not None:
            batch.peers.make_identical(logits)
            # Added to a residual of zeros, every lane's outputs make this rank's part. Its norm goes unused.
            target = Residual(
                batch.scratch.take(logits.dtype, *residual.hidden.shape).zero_(), residual.normed, 1.0
            )
        batch.experts.forward(
            self.expert_layer, logits, batch.tokens.use_weights, self.renormalise, shared, target, next_norm
        )
        if target is not residual:
            batch.add_norm(target.hidden, residual, next_norm)
