"""What the engine and the server need of a model, wherever its weights come from."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import MatrixLayout, PageLayout
from rimuru.quant.pieces import StoredPiece
from rimuru.quant.tables import StoredTable

if TYPE_CHECKING:
    from torch import Tensor

    from rimuru.checkpoint.reading import OpenFiles
    from rimuru.kernels.matrices import Expert, Matrix


class Shard(NamedTuple):
    """One rank's part of a model: its share of the heads, and of every expert's and MLP's width."""

    rank: int
    size: int


WHOLE = Shard(0, 1)


class Weights(Protocol):
    """Fills tensors that the caller owns, so that no second copy of the weights is ever held.

    Targets are contiguous, on any device and of any float dtype. Several threads may read at once.
    """

    files: OpenFiles  # that all of it is read through

    def dense_parts(self, name: str, dtype: str) -> tuple[MatrixLayout, ...]:
        """The runs of rows of a weight that stays quantised, wholly or in part. Empty for any other.

        `name` is a key of `ModelSpec.dense_shapes`. Only a matrix has any, and the embedding at most one.
        """

    def read_dense(self, name: str, out: Tensor) -> None:
        """A weight without `dense_parts`."""

    def read_parts(self, name: str, out: tuple[Matrix, ...]) -> None:
        """A weight with them."""

    def read_expert(self, layer: int, expert: int, out: Expert) -> None:
        """`layer` is one of `ModelSpec.expert_layers`, and `out` has its entry of `page_layouts`."""

    def expert_pieces(self, layer: int, expert: int, page: PageLayout) -> list[StoredPiece] | None:
        """The same, for native threads to read. `None` if only `read_expert` can convert it."""

    def table(self, layer: int) -> StoredTable:
        """Where the rows lie of one of `ModelSpec.ngram_blocks`."""

    def close(self) -> None: ...


class ModelSource(Protocol):
    """Picklable, so that it can be handed to the engine's process. Only `open` fetches weights."""

    @property
    def name(self) -> str: ...

    def spec(self) -> ModelSpec: ...

    def with_draft_head(self, may_fetch: bool = True) -> ModelSource | None:
        """The same model with its draft head, if it has one. Raises `StartupError` if that cannot be read,
        or if it alone would need the hub and not `may_fetch`.
        """

    def end_tokens(self) -> frozenset[int]:
        """The ids that end a reply."""

    def tokenizer_folder(self) -> Path:
        """A local folder with the tokenizer's files and the chat template."""

    def open(self, shard: Shard = WHOLE) -> Weights:
        """Fetches the weights if need be, and checks every tensor's name and shape."""

    def read_tower(self, out: Mapping[str, Tensor]) -> None:
        """Likewise for `ModelSpec.tower`, into tensors on the host that have its `stored_shapes`."""
