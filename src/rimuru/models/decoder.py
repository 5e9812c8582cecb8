"""The pre-norm decoder that every family is a setting of."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rimuru.kernels.operands import Norm, Residual, Rotary, Window
from rimuru.kernels.recurrent_operands import Recurrence
from rimuru.layers.attention import Attention
from rimuru.layers.batch import Batch
from rimuru.layers.linear import Linear
from rimuru.layers.mlp import PlainMLP, SwiGLU
from rimuru.layers.moe import MoE
from rimuru.layers.recurrent import Recurrent
from rimuru.layers.router import SoftmaxRouter
from rimuru.models.rotary import rotary_table
from rimuru.models.spec import ModelSpec, RecurrentSpec

# A block reads the normalised residual and adds its output. It then applies the next block's norm, so that
# the sum and the norm are one kernel.
Block = Attention | Recurrent | PlainMLP | MoE


def _attention(spec: ModelSpec, index: int, own: Mapping[str, Any], angles: Tensor) -> Attention:
    head_norms = [Norm(own[name], spec.norm_eps) if spec.qk_norm else None for name in ("q_norm", "k_norm")]
    layers, window = spec.attention_layers, None
    if spec.window is not None and index in spec.window.layers:
        layers, window = spec.window.layers, Window(spec.window.tokens, spec.attention_scale, own["sinks"])
    return Attention(
        norm=Norm(own["attention_norm"], spec.norm_eps),
        layer=layers.index(index),
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        scale=spec.attention_scale,
        sinks=own.get("sinks"),
        window=window,
        gated=spec.attention_gate,
        rotary=Rotary(angles, *head_norms),
        qkv=own["qkv"],
        qkv_bias=own.get("qkv_bias"),
        out=own["attention_out"],
        out_bias=own.get("attention_out_bias"),
    )


def _recurrent(spec: RecurrentSpec, index: int, own: Mapping[str, Any], eps: float) -> Recurrent:
    recurrence = Recurrence(
        key_heads=spec.key_heads,
        value_heads=spec.value_heads,
        key_size=spec.key_size,
        value_size=spec.value_size,
        conv=own["conv"].T.contiguous(),
        conv_bias=own.get("conv_bias"),
        decay_log=own["decay_log"],
        step_bias=own["step_bias"],
        skip=own.get("skip"),
        norm=Norm(own["recurrent_norm"], eps),
    )
    return Recurrent(
        norm=Norm(own["attention_norm"], eps),
        layer=spec.layers.index(index),
        recurrence=recurrence,
        project=own["recurrent_in"],
        out=own["recurrent_out"],
    )


def _mlp(spec: ModelSpec, index: int, own: Mapping[str, Any]) -> PlainMLP | MoE:
    norm = Norm(own["mlp_norm"], spec.norm_eps)
    if index not in spec.expert_layers:
        return PlainMLP(norm=norm, mlp=SwiGLU(own["mlp_gate_up"], own["mlp_down"]))
    shared = (
        SwiGLU(own["mlp_gate_up"], own["mlp_down"], own.get("shared_gate")) if spec.shared_width else None
    )
    return MoE(
        norm=norm,
        expert_layer=spec.expert_layers.index(index),
        router=SoftmaxRouter(own["router"], own.get("router_bias"), spec.renormalise),
        shared=shared,
    )


def _blocks(spec: ModelSpec, index: int, weights: Mapping[str, Any], angles: Tensor) -> list[Block]:
    prefix = f"layers.{index}."
    own = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
    if spec.recurrent is not None and index in spec.recurrent.layers:
        return [_recurrent(spec.recurrent, index, own, spec.norm_eps), _mlp(spec, index, own)]
    return [_attention(spec, index, own, angles), _mlp(spec, index, own)]


class Decoder:
    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, Any], max_positions: int, linear: Linear
    ) -> None:
        """`weights` are those of `spec.dense_shapes`: tensors, but for projections, which are `Dense`."""
        self.spec, self.linear = spec, linear
        self._embedding = weights["embedding"]
        self._head = weights["embedding" if spec.tied_head else "head"]
        self.dtype, self.device = self._embedding.dtype, weights["final_norm"].device
        rotated = spec.head_size - spec.unrotated
        angles = rotary_table(max_positions, rotated, spec.rope_theta, spec.yarn).to(self.device)
        self._blocks = [
            block for index in range(spec.num_layers) for block in _blocks(spec, index, weights, angles)
        ]
        self._norms = [*(block.norm for block in self._blocks), Norm(weights["final_norm"], spec.norm_eps)]

    def forward(self, batch: Batch, out: Tensor) -> None:
        """Leaves the final, normalised hidden states in `out` [T, hidden]."""
        spec, ids = self.spec, batch.tokens.ids
        residual = Residual(batch.scratch.take(out.dtype, *out.shape), out, spec.residual_scale)
        batch.kernels.embed(
            ids, batch.sampled, self._embedding, spec.embedding_scale, residual, self._norms[0]
        )
        for block, next_norm in zip(self._blocks, self._norms[1:], strict=True):
            with batch.scratch.scope():
                block(batch, residual, next_norm)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        self.linear(hidden, self._head, out=out)
        return out if self.spec.logit_scale == 1 else out.mul_(self.spec.logit_scale)
