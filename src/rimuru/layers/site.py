"""What a layer is built from, besides its block's description."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rimuru.blocks.attention import Rope
from rimuru.kernels.native.row_reader import RowReader
from rimuru.kernels.operands import Norm


@dataclass(frozen=True)
class Site:
    """A block's place in the model."""

    weights: Mapping[str, Any]  # by the block's own names: `Dense` for matrices, and otherwise tensors
    eps: float
    angles: Callable[[Rope], Tensor]
    kv_index: int  # of its first paged cache, in `Batch.kv`
    state_index: int  # in `Batch.states`
    expert_layer: int  # counting only the layers that have experts
    table: RowReader | None = None  # its layer's, on disk
    max_positions: int = 0  # of a request

    def norm(self, name: str) -> Norm:
        return Norm(self.weights[name], self.eps)
