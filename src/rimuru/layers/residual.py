"""The residual scheme: how a block gets its input, and what becomes of its output."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from rimuru.kernels.operands import Norm, Residual
from rimuru.layers.batch import Batch


class PreNorm:
    """`residual += scale * block(norm(residual))`. A sum and the norm that follows it are one kernel.

    Each block reads `normed`, and then either calls `add` or enters `mixing`, once.
    """

    def __init__(self, batch: Batch, residual: Residual, next_norms: Iterator[Norm]) -> None:
        self.normed = residual.normed
        self._batch, self._residual, self._next_norms = batch, residual, next_norms

    def add(self, output: Tensor) -> None:
        """`output` is this rank's part of the block's, and may be overwritten."""
        self._add(output, next(self._next_norms))

    @contextmanager
    def mixing(self) -> Iterator[tuple[Residual, Norm]]:
        """What `combine` adds the experts' outputs to. On one rank it is the residual itself."""
        norm = next(self._next_norms)
        if self._batch.peers is None:
            yield self._residual, norm
            return
        part = self._batch.scratch.take(self.normed.dtype, *self.normed.shape).zero_()
        yield Residual(part, self.normed, 1.0), norm  # the part's norm goes unused
        self._add(part, norm)

    def _add(self, output: Tensor, norm: Norm) -> None:
        if self._batch.peers is not None:
            self._batch.peers.all_reduce_sum(output)
        self._batch.kernels.add_norm(output, self._residual, norm)
