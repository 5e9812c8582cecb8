"""A step's spans as tensors. One device buffer holds them, so they take one copy and graphs can read them."""

from itertools import accumulate, takewhile
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from rimuru.engine.runner.recurrent_metadata import fullest_prompts, prompt_rounds, segment_table
from rimuru.kernels.operands import PromptRows, Sequences, Tokens
from rimuru.kernels.recurrent_operands import Round, Segment
from rimuru.kernels.streams import staged
from rimuru.memory.geometry import StateSize
from rimuru.scheduler.plan import Span
from rimuru.scheduler.policy.costs import SCORE_DECAY
from rimuru.utils.token_ids import packed_ids

_NEGLIGIBLE_AGE = 256  # tokens from a prompt's end, beyond which routing says nothing about its reply
_DUMMY_CONTEXT = 4096  # so that the warm-up takes the paths of a chunk deep in a long prompt

# Short prompts may run in a decode step's graph. There each row reads its whole context by itself, and
# layers with a state take the rows in turn, which beyond these bounds costs more than launching from Python.
MAX_GRAPH_PROMPT_TOKENS = 256  # in a step
_MOST_GRAPH_PROMPT_READS = 1 << 17  # their tokens times their contexts


def _prompts_are_short(spans: list[Span]) -> bool:
    prompts = [span for span in spans if not span.decodes]
    reads = sum(len(span.tokens) * (span.start + len(span.tokens)) for span in prompts)
    return (
        sum(len(span.tokens) for span in prompts) <= MAX_GRAPH_PROMPT_TOKENS
        and reads <= _MOST_GRAPH_PROMPT_READS
        and not any(span.snapshots or span.shows_image for span in prompts)
    )


class Shape(NamedTuple):
    """Rows and sequences beyond the spans' own are padding.

    To attention, each decoding row is a sequence that ends at that row's token. So a decode step's shape,
    and with it its graph, depends only on its number of rows, however they are shared among requests.
    """

    rows: int
    sequences: int  # one for each decoding row, then one for each prompt
    decoding: int  # rows, which come first

    @classmethod
    def of(cls, spans: list[Span], graph_rows: int = 0) -> "Shape":
        """`graph_rows` are those of the largest graph, if there are any.

        A short span behind a longer prompt runs as a prompt too: that step has no graph in any case.
        """
        sizes = [len(span.tokens) for span in spans]
        short = len(list(takewhile(attrgetter("decodes"), spans)))
        if short < len(spans) and sum(sizes) <= graph_rows and _prompts_are_short(spans):
            return cls.decode(sum(sizes))
        decoding = sum(sizes[:short])
        return cls(sum(sizes), decoding + len(spans) - short, decoding)

    @classmethod
    def decode(cls, size: int) -> "Shape":
        return cls(size, size, size)

    @property
    def is_decode(self) -> bool:
        return self.rows == self.decoding

    def sections(self, segment_width: int) -> tuple[list[slice], int]:
        """The fields of `Tokens`, the first three of `Sequences`, and the decoding spans' segments; then
        where the page lists begin.
        """
        sizes = [self.rows] * 4 + [self.sequences + 1, self.sequences, self.sequences]
        sizes.append(self.decoding * segment_width)
        # Kernels are compiled for 16-byte alignment.
        starts = [0, *accumulate(size + -size % 4 for size in sizes)]
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)], starts[-1]


class StepInputs:
    def __init__(
        self,
        max_rows: int,
        max_pages: int,
        page_tokens: int,
        state: StateSize,
        scored: bool,
        device: torch.device,
    ) -> None:
        """Unless `scored`, tokens add nothing to their experts' scores."""
        self._page_tokens = page_tokens
        # By a token's age. The last is for all older ones.
        self._weights = np.append(scored * SCORE_DECAY ** np.arange(_NEGLIGIBLE_AGE), 0).astype(np.float32)
        self.whole_prompts = False  # whether every token of a prompt adds as much as its last
        self._state = state
        self._segment_width = state.most and Segment.PAGES + 2 * state.most
        self._prompt_rounds: list[Round] = []  # no graph reads them, so they lie outside the buffer
        self.prompts: tuple[PromptRows, ...] = ()
        _, header = Shape.decode(max_rows).sections(self._segment_width)
        self._buffer = torch.zeros(header + max_pages, dtype=torch.int32, device=device)

    @property
    def buffer(self) -> torch.Tensor:
        """The page lists of every shape lie in it."""
        return self._buffer

    def views(self, shape: Shape) -> tuple[Tokens, Sequences, list[Round]]:
        sections, header = shape.sections(self._segment_width)
        ids, positions, kv_pages, use_weights, row_starts, lengths, page_starts, segments = (
            self._buffer[s] for s in sections
        )
        tokens = Tokens(ids, positions, kv_pages, use_weights.view(torch.float32))
        sequences = Sequences(row_starts, lengths, page_starts, self._buffer[header:], shape.decoding)
        rounds = [Round(segments.view(shape.decoding, -1), shape.decoding)] if len(segments) else []
        # A graph is captured after any write, so an earlier prompt's rounds may still be here.
        return tokens, sequences, rounds if shape.is_decode else rounds + self._prompt_rounds

    def write_dummy_run(self, shape: Shape) -> None:
        """Padding rows. Unless all of them decode, they overwrite the state in the pool's first page."""
        self.write([], shape)
        if rows := range(shape.decoding, shape.rows):
            self.prompts = (PromptRows(shape.decoding, rows, max(len(rows), _DUMMY_CONTEXT)),)
        if self._state.most and not shape.is_decode:
            spans = fullest_prompts(shape.rows, 2 * self._state.most)
            self._prompt_rounds = prompt_rounds(spans, 0, self._buffer.device, self._state)

    def write(self, spans: list[Span], shape: Shape) -> None:
        """Takes effect after the steps already queued."""
        facts = np.array(
            [(span.start, len(span.tokens), span.unread, len(span.pages)) for span in spans], np.int64
        )
        starts, sizes, unread, page_counts = facts.reshape(-1, 4).T
        pages = np.frombuffer(b"".join([span.pages for span in spans]), dtype=np.int32)
        first_rows, first_pages, rows = (
            sizes.cumsum() - sizes,
            page_counts.cumsum() - page_counts,
            int(sizes.sum()),
        )
        owner = np.repeat(np.arange(len(spans)), sizes)
        positions = np.arange(rows) + (starts - first_rows)[owner]
        # A prompt scores as if it had been decoded, so it cannot outweigh one stream's recent history.
        ages = (starts + sizes + unread - 1)[owner] - positions
        if self.whole_prompts:
            ages[:] = 0
        weights = self._weights.take(ages, mode="clip")

        short = int(np.searchsorted(first_rows, shape.decoding))  # the spans that decode
        row_starts = np.append(np.arange(min(shape.decoding, rows)), first_rows[short:])
        last_rows = np.append(row_starts, rows)[1:] - 1
        self.prompts = (
            tuple(
                PromptRows(shape.decoding + index, range(first, first + size), start + size)
                for index, (first, size, start) in enumerate(
                    np.c_[first_rows, sizes, starts][short:].tolist()
                )
            )
            if short < len(spans)
            else ()
        )

        segments = np.empty(0, np.int32)
        if self._state.most:
            if short:
                segments = segment_table(
                    spans[:short], first_rows[:short], sizes[:short], starts[:short], self._state
                )
            self._prompt_rounds = prompt_rounds(
                spans[short:], shape.decoding, self._buffer.device, self._state
            )

        tokens: list[int] = []
        for span in spans:
            tokens += span.tokens
        fields: tuple[tuple[np.ndarray, int], ...] = (  # values, and what pads them
            (np.frombuffer(packed_ids(tokens), np.int32), 0),
            (positions, 0),
            (pages[first_pages[owner] + positions // self._page_tokens], -1),
            (weights.view(np.int32), int(np.float32(-1).view(np.int32))),
            (row_starts, rows),
            (positions[last_rows] + 1, 0),
            (first_pages[owner[row_starts]], 0),
            (segments.ravel(), 0),
        )
        sections, header = shape.sections(self._segment_width)
        packed = np.empty(header + len(pages), dtype=np.int32)
        for section, (values, padding) in zip(sections, fields, strict=True):
            packed[section] = padding
            packed[section][: len(values)] = values
        packed[header:] = pages
        self._buffer[: len(packed)].copy_(staged(packed, self._buffer.device), non_blocking=True)
