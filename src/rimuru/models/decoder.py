"""The pre-norm decoder that every family is a setting of."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rimuru.kernels.operands import Norm, Residual, Rotary
from rimuru.layers.attention import Attention, rotary_table
from rimuru.layers.batch import Batch
from rimuru.layers.mlp import PlainMLP, RoutedMLP, SwiGLU
from rimuru.models.spec import ModelSpec

# A block reads the normalised stream and adds its output. It then applies the next block's norm, so that
# the sum and the norm are one kernel.
Block = Attention | PlainMLP | RoutedMLP


def _blocks(spec: ModelSpec, index: int, weights: Mapping[str, Tensor], angles: Tensor) -> list[Block]:
    prefix = f"layers.{index}."
    own = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
    norms = {name: Norm(tensor, spec.norm_eps) for name, tensor in own.items() if name.endswith("_norm")}
    attention = Attention(
        norm=norms["attention_norm"],
        layer=index,
        num_heads=spec.num_heads,
        scale=spec.attention_scale,
        rotary=Rotary(angles, norms.get("q_norm"), norms.get("k_norm")),
        qkv=own["qkv"],
        qkv_bias=own.get("qkv_bias"),
        out=own["attention_out"],
        out_bias=own.get("attention_out_bias"),
    )
    if index not in spec.expert_layers:
        return [attention, PlainMLP(norm=norms["mlp_norm"], mlp=SwiGLU(own["mlp_gate_up"], own["mlp_down"]))]
    routed = RoutedMLP(
        norm=norms["mlp_norm"],
        expert_layer=spec.expert_layers.index(index),
        router=own["router"],
        renormalise=spec.renormalise,
        shared=SwiGLU(own["mlp_gate_up"], own["mlp_down"]) if spec.shared_width else None,
        shared_gate=own.get("shared_gate"),
    )
    return [attention, routed]


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Mapping[str, Tensor], max_positions: int) -> None:
        """`weights` are those of `spec.dense_shapes`."""
        self.spec = spec
        self._embedding = weights["embedding"]
        self.head = weights["embedding" if spec.tied_head else "head"]
        angles = rotary_table(max_positions, spec.head_size, spec.rope_theta).to(self.head.device)
        self._blocks = [
            block for index in range(spec.num_layers) for block in _blocks(spec, index, weights, angles)
        ]
        self._norms = [*(block.norm for block in self._blocks), Norm(weights["final_norm"], spec.norm_eps)]

    def forward(self, batch: Batch, out: Tensor) -> None:
        """Leaves the final, normalised hidden states in `out` [T, hidden]."""
        spec, ids = self.spec, batch.tokens.ids
        stream = Residual(batch.scratch.take(out.dtype, *out.shape), out, spec.residual_scale)
        batch.kernels.embed(ids, batch.sampled, self._embedding, spec.embedding_scale, stream, self._norms[0])
        for block, next_norm in zip(self._blocks, self._norms[1:], strict=True):
            with batch.scratch.scope():
                block(batch, stream, next_norm)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        torch.mm(hidden, self.head.T, out=out)
        return out if self.spec.logit_scale == 1 else out.mul_(self.spec.logit_scale)
