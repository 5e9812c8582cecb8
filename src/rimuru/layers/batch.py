"""All that a block is given besides its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rimuru.experts.lanes import Lanes
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import KVLayer, Sequences, Tokens
from rimuru.kernels.recurrent_operands import Round, StateLayer
from rimuru.kernels.scratch import Scratch


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    sequences: Sequences
    sampled: Tensor  # the tokens that the step before chose
    kv: list[KVLayer]
    states: list[StateLayer]
    rounds: list[Round]
    experts: Lanes
    kernels: Kernels
    scratch: Scratch

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The result is scratch."""
        out = self.scratch.take(x.dtype, len(x), len(weight))
        return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
