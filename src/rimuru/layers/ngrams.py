"""The n-gram block. Its rows are asked for as a pass begins, and read while the blocks before it run."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from rimuru.blocks.ngrams import NgramBlock
from rimuru.kernels.matrices import Dense
from rimuru.kernels.native.row_reader import RowReader
from rimuru.kernels.ngram_operands import Hashing, NgramNorms
from rimuru.kernels.operands import TIMEOUT_SECONDS
from rimuru.kernels.recurrent_operands import Round
from rimuru.kernels.streams import Marker
from rimuru.layers.batch import Batch
from rimuru.layers.linear import shape_of
from rimuru.layers.residual import Residuals
from rimuru.layers.site import Site
from rimuru.layers.streams import Streams


@dataclass(frozen=True, kw_only=True)
class Ngrams:
    state: int  # in `Batch.states`
    hashing: Hashing
    table: RowReader
    project: Dense
    norms: NgramNorms
    conv: Tensor  # [tap, channel]
    dilation: int

    @classmethod
    def build(cls, block: NgramBlock, site: Site) -> Self:
        own, conv = site.weights, site.weights["ngram_conv"].T.contiguous()
        constants = (block.multipliers, block.sizes, block.offsets)
        multipliers, sizes, offsets = (torch.tensor(each, device=conv.device) for each in constants)
        assert site.table is not None
        return cls(
            state=site.state_index,
            hashing=Hashing(multipliers, sizes, offsets, block.boundary),
            table=site.table,
            project=own["ngram_in"],
            norms=NgramNorms(*(site.norm(f"ngram_{name}_norm") for name in NgramNorms._fields)),
            conv=conv,
            dilation=block.dilation,
        )

    def request_rows(self, batch: Batch) -> None:
        """The hashes are made on the device, since only it knows the tokens that the last step chose."""
        tokens, mailbox = batch.tokens, self.table.mailbox
        state = batch.states[self.state]._replace(ssm_bytes=0)  # the conv's turn comes later
        for round_ in batch.rounds:
            batch.kernels.hash_ngrams(tokens.ids, batch.sampled, round_, self.hashing, state, mailbox.ids)
            batch.take_snapshots(round_, state)
        batch.kernels.request_rows(tokens.kv_pages, mailbox)

    def __call__(self, batch: Batch, residual: Residuals) -> None:
        assert isinstance(residual, Streams)
        streams, state = residual.streams, batch.states[self.state]._replace(conv_bytes=0)
        with batch.scratch.scope():
            projected = batch.keep(streams.dtype, len(streams), shape_of(self.project)[0])
            batch.linear(self._rows(batch), self.project, out=projected)
            projected = projected.view(len(streams), -1, streams.shape[2])
            batch.kernels.gate_ngrams(projected, self.norms, streams)
            inputs, flat = projected[:, :-1].flatten(1), streams.flatten(1)
            for round_ in batch.rounds:
                batch.kernels.convolve_ngrams(inputs, round_, self.conv, self.dilation, state, flat)
                batch.take_snapshots(round_, state)
        batch.on_accept(partial(self._replay, batch, inputs))
        residual.advance()

    def _replay(self, batch: Batch, inputs: Tensor, round_: Round) -> None:
        """For the states alone."""
        kernels, state = batch.kernels, batch.states[self.state]
        rows = batch.scratch.take(torch.int64, len(inputs), len(self.hashing.sizes))
        streams = batch.scratch.take(inputs.dtype, *inputs.shape)
        kernels.hash_ngrams(batch.tokens.ids, batch.sampled, round_, self.hashing, state, rows)
        kernels.convolve_ngrams(inputs, round_, self.conv, self.dilation, state, streams)

    def _rows(self, batch: Batch) -> Tensor:
        mailbox, count = self.table.mailbox, len(batch.tokens.ids)
        if batch.sequences.decoding == count:
            batch.kernels.await_rows(mailbox, TIMEOUT_SECONDS, batch.counters)
        else:  # a long prompt's rows may take longer than a kernel should wait, and it has no graph
            Marker(self.conv.device).wait()
            self.table.wait()
        rows = batch.scratch.take(mailbox.rows.dtype, count, mailbox.rows.shape[1])
        batch.kernels.take_rows(mailbox, rows)
        return rows
