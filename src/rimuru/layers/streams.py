"""Residual schemes of several streams."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rimuru.blocks.block import Block
from rimuru.blocks.residual import GatedStreamsResidual, SinkhornStreamsResidual
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Norm, Residual
from rimuru.kernels.stream_operands import Mixer
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of
from rimuru.layers.residual import Embed, Start
from rimuru.layers.site import Site

_ROW_ALIGNMENT = 16  # values; cuBLAS's fast kernels need aligned rows


class Streams(ABC):
    """`Residuals` whose streams all start as the embedding. A scheme says how blocks read and write them.

    A block whose `part` is "streams" has no `normed`. It changes `streams` itself, and then calls `advance`.
    """

    def __init__(self, count: int, idle_norm: Norm, batch: Batch, normed: Tensor, embed: Embed) -> None:
        """`idle_norm` is any of the hidden size, for kernels that end in one."""
        self.normed, self._batch = normed, batch
        self.streams = batch.scratch.take(normed.dtype, len(normed), count, normed.shape[1])
        with batch.scratch.scope():
            embedding = batch.scratch.take(normed.dtype, *normed.shape)
            if (own := embed(Residual(embedding, normed, 1.0), idle_norm)) is None:
                self.streams.copy_(embedding[:, None])
            else:
                torch.add(own.view_as(self.streams), embedding[:, None], out=self.streams)

    def add(self, output: Tensor) -> None:
        if self._batch.peers is not None:
            self._batch.peers.all_reduce_sum(output)
        self.advance(output)

    @contextmanager
    def mixing(self) -> Iterator[tuple[Residual, None]]:
        total = self._batch.scratch.take(self.normed.dtype, *self.normed.shape)
        yield Residual(total, self.normed, 1.0), None
        self.add(total)

    @abstractmethod
    def advance(self, output: Tensor | None = None) -> None:
        """Writes any block's whole output to the streams, and reads the next block's input from them."""


class Gates(NamedTuple):
    norm: Norm
    down: Dense  # to the rank of the gates that read, and then to a logit for each stream that is written
    up: Tensor

    @classmethod
    def of(cls, site: Site, name: str) -> Self:
        return cls(
            site.norm(f"{name}_norm"), site.weights[f"{name}_gates_down"], site.weights[f"{name}_gates_up"]
        )


class GatedStreams(Streams):
    @classmethod
    def build(cls, scheme: GatedStreamsResidual, blocks: Sequence[tuple[Block, Site]], head: Site) -> Start:
        gates = [None if block.part == "streams" else Gates.of(site, block.part) for block, site in blocks]
        final = Gates.of(head, "final")
        idle_norm = final.norm._replace(weight=final.norm.weight.chunk(scheme.streams)[0])
        return partial(cls, scheme, [*gates, final], idle_norm)

    def __init__(
        self,
        scheme: GatedStreamsResidual,
        gates: list[Gates | None],
        idle_norm: Norm,
        batch: Batch,
        normed: Tensor,
        embed: Embed,
    ) -> None:
        super().__init__(scheme.streams, idle_norm, batch, normed, embed)
        self._next_gates, self._rank, width = iter(gates), scheme.rank, scheme.rank + scheme.streams
        self._logits = batch.scratch.take(normed.dtype, len(normed), width + -width % _ROW_ALIGNMENT)
        self.advance()

    def advance(self, output: Tensor | None = None) -> None:
        batch, streams, logits, gates = self._batch, self.streams, self._logits, next(self._next_gates)
        with batch.scratch.scope():
            normed = batch.scratch.take(streams.dtype, *streams.shape)
            writes = logits[:, self._rank :][:, : streams.shape[1]]
            batch.kernels.write_streams(output, writes, streams, gates.norm if gates else None, normed)
            if gates is not None:
                batch.linear(normed.flatten(1), gates.down, out=logits[:, : shape_of(gates.down)[0]])
                batch.kernels.read_streams(normed, logits[:, : self._rank], gates.up, self.normed)


class SinkhornStreams(Streams):
    @classmethod
    def build(
        cls, scheme: SinkhornStreamsResidual, blocks: Sequence[tuple[Block, Site]], head: Site
    ) -> Start:
        def way_in(site: Site, name: str) -> tuple[Mixer | None, Norm]:
            norm, own, key = site.norm(f"{name}_norm"), site.weights, f"{name}_mixer"
            if key not in own:
                return None, norm
            return Mixer(
                own[key], own[key + "_bias"], own[key + "_scales"], scheme.iterations, scheme.eps
            ), norm

        ways = [way_in(site, block.part) for block, site in blocks]
        return partial(cls, scheme.streams, [*ways, way_in(head, "final")])

    def __init__(
        self, count: int, ways_in: list[tuple[Mixer | None, Norm]], batch: Batch, normed: Tensor, embed: Embed
    ) -> None:
        super().__init__(count, ways_in[0][1], batch, normed, embed)
        self._ways_in = iter(ways_in)
        self._weights = batch.scratch.take(torch.float32, len(normed), 1 + count, count)
        self.advance()

    def advance(self, output: Tensor | None = None) -> None:
        batch, (mixer, norm) = self._batch, next(self._ways_in)
        batch.kernels.mix_streams(
            output, self._weights, self.streams, mixer, norm, self.normed, batch.scratch
        )
