"""What the engine and the server need of a model, wherever its weights come from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rimuru.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


class Shard(NamedTuple):
    """One rank's part of a model: its share of the heads, and of every expert's and MLP's width."""

    rank: int
    size: int


WHOLE = Shard(0, 1)


class Weights(Protocol):
    """Fills tensors that the caller owns, so that no second copy of the weights is ever held.

    Targets are contiguous, on any device and of any float dtype. Several threads may read at once.
    """

    def read_dense(self, name: str, out: Tensor) -> None:
        """`name` is a key of `ModelSpec.dense_shapes`."""

    def read_expert(self, layer: int, expert: int, gate_up: Tensor, down: Tensor) -> None:
        """`gate_up` is [2 * width, hidden], gate rows first; `down` is [hidden, width].

        `layer` is one of `ModelSpec.expert_layers`.
        """

    def close(self) -> None: ...


class ModelSource(Protocol):
    """Picklable, so that it can be handed to the engine's process. Only `open` fetches weights."""

    @property
    def name(self) -> str: ...

    def spec(self) -> ModelSpec: ...

    def end_tokens(self) -> frozenset[int]:
        """The ids that end a reply."""

    def tokenizer_folder(self) -> Path:
        """A local folder with the tokenizer's files and the chat template."""

    def open(self, shard: Shard = WHOLE) -> Weights:
        """Fetches the weights if need be, and checks every tensor's name and shape."""
