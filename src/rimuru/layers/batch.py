"""All that a block is given besides its weights."""

from dataclasses import dataclass

from torch import Tensor

from rimuru.experts.runtime import ExpertRuntime
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import KVLayer, Sequences, Tokens
from rimuru.kernels.recurrent_operands import Round, StateLayer
from rimuru.kernels.scratch import Scratch
from rimuru.layers.linear import Linear
from rimuru.layers.peers import Peers


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    sequences: Sequences
    sampled: Tensor  # the tokens that the step before chose
    kv: list[KVLayer]
    states: list[StateLayer]
    rounds: list[Round]
    experts: ExpertRuntime
    kernels: Kernels
    scratch: Scratch
    linear: Linear
    counters: Tensor  # see `Counters`
    peers: Peers | None = None  # the other ranks, if each holds a slice of the model

    def take_snapshots(self, round_: Round, state: StateLayer) -> None:
        """Once the layer has run the round."""
        if round_.snapshots is not None:
            for index, size in ((state.ssm_index, state.ssm_bytes), (state.conv_index, state.conv_bytes)):
                if size:
                    self.kernels.copy_pages(state.pool, state.pool, round_.snapshots[index], size)
