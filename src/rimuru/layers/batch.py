"""All that a block is given besides its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rimuru.experts.runtime import ExpertRuntime
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import KVLayer, PromptRows, Sequences, Tokens
from rimuru.kernels.recurrent_operands import Round, StateLayer
from rimuru.kernels.scratch import Scratch
from rimuru.layers.linear import Linear
from rimuru.layers.peers import Peers

Replay = Callable[[Round], object]


class ImageRows(NamedTuple):
    """Rows whose embeddings come from a tower."""

    rows: slice
    embeddings: Tensor | None  # on the host. Only rank 0 has them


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
    prompts: tuple[PromptRows, ...] = ()  # none in a graph, where a block must do without them
    images: Sequence[ImageRows] = ()
    replays: list[Replay] | None = None  # in a pass that may have drafts; see `on_accept`
    caches_only: bool = False  # nothing reads the output, so a block may stop once its caches are written

    def keep(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Scratch for the inputs of a state's update. Where there may be drafts, it outlasts the pass."""
        return (self.scratch.take if self.replays is None else self.scratch.keep)(dtype, *shape)

    def on_accept(self, replay: Replay) -> None:
        """Kernels write no state for a tentative segment. Once its drafts are judged, `replay` does so.

        It gets a decode round in which such segments end at their last accepted token, and the others are
        empty. It may read `tokens`, `sampled` and what came from `keep`, and take scratch.
        """
        if self.replays is not None:
            self.replays.append(replay)

    def take_snapshots(self, round_: Round, state: StateLayer) -> None:
        """Once the layer has run the round."""
        if round_.snapshots is not None:
            for index, size in ((state.ssm_index, state.ssm_bytes), (state.conv_index, state.conv_bytes)):
                if size:
                    self.kernels.copy_pages(state.pool, state.pool, round_.snapshots[index], size)
