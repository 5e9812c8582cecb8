"""Judges a step's drafts on the device, and brings each request's state up to its last right one.

A draft is right if it equals what the sampler drew for its position. That draw depends on the seed, the
position and the logits alone, so drafts change how many tokens a step yields, and never which.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rimuru.engine.runner.passes import Pass
from rimuru.engine.sample.sampler import Extras, Sampler, Samples
from rimuru.kernels.operands import Sequences, Tokens
from rimuru.kernels.recurrent_operands import Round, Segment
from rimuru.kernels.streams import download, staged, upload
from rimuru.scheduler.plan import MAX_DECODE_TOKENS, MAX_VERIFIED_ROWS, Span


class DraftVerifier:
    """Its draws lie apart from those of plain steps, which the replay of a state may still read."""

    def __init__(self, sampler: Sampler, vocab_size: int, page_tokens: int) -> None:
        self._sampler, self._page_tokens, device = sampler, page_tokens, sampler.sampled.device
        self.first_drawn = len(sampler.sampled) - MAX_VERIFIED_ROWS  # in `Sampler.sampled`
        self.outcome = sampler.sampled[-2 * MAX_VERIFIED_ROWS :]
        self.accepted, self._drawn = self.outcome.chunk(2)  # right drafts by span; tokens by row
        # Each span's first row, and how many of its drafts may be accepted.
        self._spans = torch.zeros(2, MAX_VERIFIED_ROWS, dtype=torch.int64, device=device)
        self._depths = torch.arange(MAX_DECODE_TOKENS, device=device)
        self._goes_on = torch.ones(vocab_size, dtype=torch.bool, device=device)

    def end_at(self, tokens: Iterable[int]) -> None:
        """No state moves past one of these, so that the next turn can resume where the reply ended."""
        self._goes_on[list(tokens)] = False

    def catch_up(
        self, earlier: list[Span], spans: list[Span], views: tuple[Tokens, Sequences, list[Round]]
    ) -> None:
        """Corrects the inputs of a step that was planned before the drafts of the `earlier` one were judged.

        Its requests move back by their wrong drafts, and take the draw after their last right one.
        """
        tokens, sequences, rounds = views
        firsts = list(accumulate((len(span.tokens) for span in earlier), initial=0))
        table, row = np.zeros((3, len(tokens.ids)), np.int64), 0
        table[2] = -1
        for span in spans:
            if (index := ~span.tokens[0]) >= 0:
                table[:2, row : row + len(span.tokens)] = [[index], [earlier[index].drafts]]
                table[2, row] = firsts[index]
            row += len(span.tokens)
        indices, drafts, first_rows = upload(table, tokens.ids.device)
        accepted = self.accepted[indices]
        tokens.ids.copy_(torch.where(first_rows >= 0, self._drawn[first_rows + accepted], tokens.ids))
        wrong = (drafts - accepted).clamp_(min=0).int()
        tokens.positions.sub_(wrong)
        sequences.lengths.sub_(wrong)
        pages = sequences.pages[sequences.page_starts + tokens.positions // self._page_tokens]
        tokens.kv_pages.copy_(pages.masked_fill_(tokens.kv_pages < 0, -1))
        for segments, *_ in rounds:
            segments[:, Segment.POSITION] -= wrong[segments[:, Segment.ROW]] * (
                segments[:, Segment.COUNT] > 0
            )

    def sample(self, done: Pass, hidden: Tensor, spans: list[Span], extras: Extras) -> Samples:
        """Draws after every row. Each span has one token and then its drafts."""
        rows: list[Span] = []
        changes, prompts, table = {}, {}, np.zeros(self._spans.shape, np.int64)
        for number, span in enumerate(spans):
            later = extras.after_drafts.get(span.request_id, [None] * span.drafts)
            table[:, number] = len(rows), len(later)
            for row, own in enumerate([extras.changes.get(span.request_id), *later], len(rows)):
                if own is not None:
                    changes[str(row)] = own
            if span.request_id in extras.prompts:
                prompts[str(len(rows))] = extras.prompts[span.request_id]
            for position, token in enumerate(span.tokens, span.start):
                rows.append(Span(str(len(rows)), position, [token], 0, span.pages, span.params, span.seed))
        samples = self._sampler.sample(hidden, rows, Extras(changes, prompts), self.first_drawn)
        self._spans.copy_(staged(table, hidden.device), non_blocking=True)
        done.run(self.accept)
        return replace(samples, accepted=download(self.accepted[: len(spans)]))

    def accept(self, done: Pass) -> None:
        first, most = self._spans[:, : done.rows, None]
        rows = (first + self._depths).clamp_(max=done.rows - 1)
        ids = done.batch.tokens.ids[rows]
        tokens = torch.where(ids < 0, self._sampler.sampled[(~ids).clamp_(min=0)], ids)
        allowed = ((self._depths <= most) & self._goes_on[tokens]).cumprod(1)[:, 1:]
        right = (tokens[:, 1:] == self._drawn[rows[:, :-1]]) * allowed
        torch.sum(right.cumprod(1), 1, out=self.accepted[: done.rows])

    def advance_states(self, done: Pass) -> None:
        """For a model that has any. It rewrites the pass's segments."""
        (round_,), segments = done.batch.rounds, done.batch.rounds[0].segments
        segments[:, Segment.COUNT] = (self.accepted[: done.rows] + 1) * segments[:, Segment.TENTATIVE]
        segments[:, Segment.TENTATIVE].zero_()
        for replay in done.replays or ():
            with done.batch.scratch.scope():
                replay(round_)
