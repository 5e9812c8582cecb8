"""The tables that layers with a state read: a step's spans as segments, and its prompts cut into rounds.

A segment ends wherever a snapshot is wanted, and where a round is full, which bounds a layer's memory.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Packing, Round
from rimuru.kernels.streams import upload
from rimuru.memory.geometry import NO_STATE, StateSize
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span
from rimuru.scheduler.policy.costs import ROUND_TOKENS

ROUND_SEGMENTS = 32


class _Cut(NamedTuple):
    span: Span
    row: int
    position: int
    tokens: int


def segment_table(
    spans: list[Span],
    rows: np.ndarray,
    counts: np.ndarray,
    positions: np.ndarray,
    state: StateSize = NO_STATE,
) -> np.ndarray:
    """See `Segment`. `state` matters only if it grows."""
    if state.grows:
        pages = np.zeros((len(spans), state.most, 2), np.int32)
        for own, span in zip(pages, spans, strict=True):
            held = np.reshape(span.state or (), (2, -1)).T
            own[: len(held)] = held
    else:
        pages = np.frombuffer(b"".join([span.state or b"" for span in spans]), dtype=np.int32)
    starts, tentative = counts.cumsum() - counts, [span.drafts > 0 for span in spans]
    return np.column_stack((rows, starts, counts, positions, tentative, pages.reshape(len(spans), -1)))


def prompt_rounds(
    spans: list[Span], first_row: int, device: torch.device, state: StateSize = NO_STATE
) -> list[Round]:
    return [_upload(cuts, device, state) for cuts in _cut(spans, first_row)]


def fullest_prompts(rows: int, state_pages: int) -> list[Span]:
    """Spans whose first round takes as much memory as any of `rows` tokens can. All use the first page."""
    short = min(ROUND_SEGMENTS, rows) - 1
    state = array("i", [0] * state_pages)
    return [
        Span("", 0, [0] * size, 0, array("i"), SamplingParams(), 0, state, ((size, state),))
        for size in (*[1] * short, rows - short)
    ]


def _cut(spans: list[Span], row: int) -> Iterator[list[_Cut]]:
    waiting: deque[_Cut] = deque()  # what is left of each span
    for span in spans:
        waiting.append(_Cut(span, row, span.start, len(span.tokens)))
        row += len(span.tokens)
    while waiting:
        cuts: list[_Cut] = []
        rests, room = [], ROUND_TOKENS
        while waiting and room and len(cuts) < ROUND_SEGMENTS:
            span, row, position, left = waiting.popleft()
            taken = min(left, room, *(stop - position for stop, _ in span.snapshots if stop > position))
            cuts.append(_Cut(span, row, position, taken))
            room -= taken
            if taken < left:
                rests.append(_Cut(span, row + taken, position + taken, left - taken))
        waiting += rests
        yield cuts


def _copy_lists(pairs: list[tuple["array[int] | None", "array[int]"]], state: StateSize) -> np.ndarray:
    """From each (state, snapshot). A state that grows may have pages that its snapshot does not need yet."""
    lists, columns = (2 if state.grows else len(pairs[0][1])), []
    for pair in pairs:
        source, target = (np.reshape(pages or (), (lists, -1)) for pages in pair)
        columns.append(np.stack((source[:, : target.shape[1]], target), axis=-1).reshape(lists, -1))
    copies = np.hstack(columns)
    return np.insert(copies, 0, copies.shape[1] // 2, axis=1)


def _upload(cuts: list[_Cut], device: torch.device, state: StateSize) -> Round:
    rows, positions, counts = np.array([cut[1:] for cut in cuts]).T
    starts, chunk_counts = np.append(0, counts.cumsum()), -(-counts // CHUNK_TOKENS)
    first_chunks = chunk_counts.cumsum() - chunk_counts
    owners = np.repeat(np.arange(len(cuts)), chunk_counts)
    copies = [
        (span.state, snapshot)
        for span, _, position, tokens in cuts
        for stop, snapshot in span.snapshots
        if stop == position + tokens
    ]

    def on_device(values: np.ndarray) -> torch.Tensor:
        return upload(np.ascontiguousarray(values, dtype=np.int32), device)

    packing = Packing(
        on_device(np.arange(starts[-1]) + np.repeat(rows - starts[:-1], counts)),
        on_device(starts),
        on_device(first_chunks),
        on_device(np.column_stack((owners, np.arange(len(owners)) - first_chunks[owners]))),
    )
    return Round(
        on_device(segment_table([cut.span for cut in cuts], rows, counts, positions, state)),
        int(starts[-1]),
        packing,
        on_device(_copy_lists(copies, state)) if copies else None,
    )
