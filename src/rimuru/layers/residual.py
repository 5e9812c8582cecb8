"""How a block gets its input, and what becomes of its output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol

from torch import Tensor

from rimuru.blocks.block import Block
from rimuru.blocks.residual import PreNormResidual
from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch
from rimuru.layers.site import Site


class Residuals(Protocol):
    """Those of one pass. Each block reads `normed`, and then either calls `add` or enters `mixing`, once."""

    normed: Tensor  # [T, hidden]. After the last block it holds the head's input

    def add(self, output: Tensor) -> None:
        """`output` is this rank's part of the block's, and may be overwritten."""

    def mixing(self) -> AbstractContextManager[tuple[Residual, Norm | None]]:
        """Where `combine` puts the experts' sum."""


# Writes the tokens' embeddings and their norm. It may return scratch [T, streams * hidden] to be added.
Embed = Callable[[Residual, Norm], Tensor | None]
# Begins a pass, given what is to be `normed`. A scheme builds it from the sites of all blocks and the head.
Start = Callable[[Batch, Tensor, Embed], Residuals]


class PreNorm:
    """A sum and the norm that follows it are one kernel."""

    @classmethod
    def build(cls, scheme: PreNormResidual, blocks: Sequence[tuple[Block, Site]], head: Site) -> Start:
        norms = [site.norm(f"{block.part}_norm") for block, site in blocks]
        return partial(cls, [*norms, head.norm("final_norm")], scheme.scale)

    def __init__(self, norms: list[Norm], scale: float, batch: Batch, normed: Tensor, embed: Embed) -> None:
        self.normed, self._batch, self._next_norms = normed, batch, iter(norms)
        self._residual = Residual(batch.scratch.take(normed.dtype, *normed.shape), normed, scale)
        embed(self._residual, next(self._next_norms))

    def add(self, output: Tensor) -> None:
        self._add(output, next(self._next_norms))

    @contextmanager
    def mixing(self) -> Iterator[tuple[Residual, Norm | None]]:
        """On one rank the experts add to the residual itself."""
        norm = next(self._next_norms)
        if self._batch.peers is None:
            yield self._residual, norm
            return
        part = self._batch.scratch.take(self.normed.dtype, *self.normed.shape)
        yield Residual(part, self.normed, 1.0), None
        self._add(part, norm)

    def _add(self, output: Tensor, norm: Norm) -> None:
        if self._batch.peers is not None:
            self._batch.peers.all_reduce_sum(output)
        self._batch.kernels.add_norm(output, self._residual, norm)
