"""Runs a checkpoint's draft head at the end of a step, while the host reads that step and plans the next.

The head's entry for position t takes the model's state at t and token t + 1. Every step writes those of its
rows to the head's KV. Passes then draft from each request's last accepted row, one token each.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rimuru.engine.runner.graphs import DecodeGraphs
from rimuru.engine.runner.inputs import Shape
from rimuru.engine.runner.passes import Pass
from rimuru.engine.runner.verifier import DraftVerifier
from rimuru.experts.runtime import ExpertRuntime
from rimuru.kernels.operands import Sequences, Tokens
from rimuru.kernels.streams import Marker, download, staged, upload
from rimuru.layers.batch import Batch
from rimuru.models.decoder import Decoder
from rimuru.scheduler.plan import MAX_VERIFIED_ROWS, Span, drafted_id
from rimuru.speculative import MAX_DRAFTS


class Drafter:
    def __init__(
        self,
        model: Decoder,
        verifier: DraftVerifier,
        sampled: Tensor,
        inputs: Tensor,
        max_rows: int,
        page_tokens: int,
        use_weight: float,
        has_output_head: bool,
    ) -> None:
        """`inputs` is the buffer that holds every step's page lists. Drafts go to `sampled`."""
        self._model, self._verifier, self._inputs, self._chooses = model, verifier, inputs, has_output_head
        self._page_tokens, self._use_weight, device = page_tokens, use_weight, sampled.device
        self._first = ~drafted_id(max_rows, 0, 0)
        self._drafts = sampled[self._first :][: MAX_DRAFTS * MAX_VERIFIED_ROWS].view(MAX_DRAFTS, -1)
        self._following = torch.zeros(max_rows, dtype=torch.int32, device=device)  # each row's next token
        # By request, for its next pass: its token, its position, its pages' end, and their list's start.
        self._rows = torch.zeros(4, MAX_VERIFIED_ROWS, dtype=torch.int32, device=device)
        self._ids = self._rows[0]
        self._states = torch.zeros(MAX_VERIFIED_ROWS, model.state_width, dtype=model.dtype, device=device)
        self._offsets = torch.zeros(MAX_VERIFIED_ROWS, 2, 3, dtype=torch.int32, device=device)  # see `Mrope`
        self._row_starts = torch.arange(MAX_VERIFIED_ROWS + 1, dtype=torch.int32, device=device)
        self._graphs: dict[ExpertRuntime, DecodeGraphs] = {}
        self._latest: tuple[Tensor, Marker] | None = None

    def follow(self, done: Pass, spans: list[Span], verified: bool) -> None:
        """Comes after a step's sampling."""
        following: list[int] = []
        draw = self._verifier.first_drawn if verified else 0
        for span in spans:
            if verified:  # a right draft equals the draw before it
                following += range(~draw, ~(draw := draw + len(span.tokens)), -1)
            else:
                following += [*span.tokens[1:], ~draw if span.samples else span.following]
                draw += span.samples
        values = staged(np.array(following, np.int32), self._following.device)
        self._following[: len(following)].copy_(values, non_blocking=True)
        done.run(self.write_kv)

    def write_kv(self, done: Pass) -> None:
        tokens = done.batch.tokens._replace(ids=self._following[: done.rows])
        with done.batch.scratch.scope():
            self._model.write_draft_kv(
                replace(done.batch, tokens=tokens, images=(), replays=None), done.states
            )

    def draft(self, done: Pass, spans: list[Span], verified: bool, lanes: ExpertRuntime, passes: int) -> None:
        """Comes after `follow`, for a step in which every span has one token besides its drafts."""
        count, sequences = len(spans), done.batch.sequences
        firsts = np.cumsum([0, *(len(span.tokens) for span in spans[:-1])])
        ends = [min(len(span.pages) * self._page_tokens, self._model.max_positions) for span in spans]
        rows, own_ends = upload(np.array([firsts, ends], np.int64), self._rows.device)
        if verified:
            rows += self._verifier.accepted[:count]
        page_starts = sequences.page_starts[rows] + int(sequences.pages.storage_offset())
        own = self._following[rows], done.batch.tokens.positions[rows], own_ends.int(), page_starts
        self._rows.zero_()[:, :count] = torch.stack(own)
        torch.index_select(done.states, 0, rows, out=self._states[:count])
        if (mrope := done.batch.tokens.mrope) is not None:
            torch.index_select(mrope.offsets, 0, rows, out=self._offsets[:count])
        for drafts in self._drafts[:passes]:
            if graphs := self._graphs.get(lanes):
                graphs.replay(graphs.padded(count))
            else:
                self.run_pass(done.batch, lanes, Shape.decode(count))
            drafts.copy_(self._ids)
        self._latest = download(self._drafts[:passes]), Marker(self._rows.device)

    def run_pass(self, like: Batch, lanes: ExpertRuntime, shape: Shape) -> None:
        ids, positions, ends, page_starts = self._rows[:, : shape.rows]
        states, live = self._states[: shape.rows], positions < ends
        at = positions * live
        kv_pages = self._inputs[page_starts + at // self._page_tokens].masked_fill_(~live, -1)
        tokens = Tokens(ids, at, kv_pages, (live * (self._use_weight + 1)).sub_(1))
        if like.tokens.mrope is not None:
            tokens = tokens._replace(mrope=like.tokens.mrope._replace(offsets=self._offsets[: shape.rows]))
        row_starts = self._row_starts[: shape.rows + 1]
        sequences = Sequences(row_starts, at + live, page_starts, self._inputs, shape.rows)
        batch = replace(like, tokens=tokens, sequences=sequences, rounds=[], experts=lanes, replays=None)
        lanes.begin(shape.rows)
        with batch.scratch.scope():
            hidden = self._model.draft(batch, states)
            if self._chooses:
                logits = batch.scratch.take(hidden.dtype, shape.rows, self._model.spec.vocab_size)
                ids.copy_(self._model.logits(hidden, logits).argmax(-1))
            else:
                ids.zero_()
        lanes.end()
        if batch.peers is not None:
            batch.peers.all_reduce_max(ids)
        positions += 1

    def capture(self, like: Batch, lanes: ExpertRuntime, sizes: list[int]) -> None:
        self._graphs[lanes] = graphs = DecodeGraphs(partial(self.run_pass, like, lanes), sizes)
        for size in sizes:
            graphs.replay(size)

    def release_graphs(self) -> None:
        self._graphs.clear()

    def wait(self) -> None:
        if self._latest is not None:
            self._latest[1].wait()

    def read(self, drafted_ids: list[int]) -> list[int]:
        """Waits for the latest drafts."""
        assert self._latest is not None
        self.wait()
        return self._latest[0].numpy().ravel()[~np.array(drafted_ids) - self._first].tolist()
