"""One step, as the scheduler hands it to the runner. Pages are addresses in `PAGE_UNIT`s."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from rimuru.images import PromptImage, overlapping
from rimuru.memory.allocator import Slot
from rimuru.records import FinishReason
from rimuru.sampling import SamplingParams
from rimuru.speculative import MAX_DRAFTS

MAX_DECODE_TOKENS = 1 + MAX_DRAFTS  # of one request, that a graph takes whatever its context
MAX_VERIFIED_ROWS = 256


def verified_rows(max_rows: int) -> int:
    """The most in a step with drafts. It keeps each row's inputs to every state, in the memory that a
    prompt's pass of `max_rows` takes anyway.
    """
    return min(max(max_rows // 16, 64), MAX_VERIFIED_ROWS, max_rows)


def drafted_id(max_rows: int, depth: int, index: int) -> int:
    """Stands for a draft that the head made after the step before, for that step's `index`th span."""
    return ~(max_rows + depth * MAX_VERIFIED_ROWS + index)


@dataclass(slots=True)
class Span:
    """A run of one request's tokens. It stays valid whatever then happens to the request.

    Until the step before is committed, `start` counts all of that step's drafts as right.
    """

    request_id: str
    start: int  # position of the first token
    # A negative entry is a token that is still being sampled: `~entry` is its index among the sampling
    # spans of the step before. Or it is a `drafted_id`.
    tokens: list[int]
    unread: int  # known tokens beyond this span; the span samples if there are none
    pages: "array[int]"  # the request's KV pages in order, typecode "i", covering at least this span
    params: SamplingParams
    seed: int
    # A hybrid's state, typecode "i": its SSM pages, then as many conv pages, covering at least this span.
    # It is updated in place. If `start` is 0 its old bytes mean nothing, and the state begins at zero.
    state: "array[int] | None" = None
    # (position, pages laid out as `state`), ascending, with start < position <= start + len(tokens): the step
    # also leaves there the state as it stands after `position` tokens. Only spans of several tokens have any.
    snapshots: tuple[tuple[int, "array[int]"], ...] = ()
    images: tuple[PromptImage, ...] = ()  # all of the request's, since each shifts the positions after it
    # Its last so many tokens are drafts. It then samples after each token, and of those draws the ones up to
    # the first that differs from the next draft count. Its state ends after the last draft that was right.
    drafts: int = 0
    following: int = 0  # the first unread token, for a draft head

    @property
    def samples(self) -> bool:
        return self.unread == 0

    @property
    def shows_image(self) -> bool:
        return bool(self.images) and any(overlapping(self.images, self.start, self.start + len(self.tokens)))

    @property
    def decodes(self) -> bool:
        """Whether the decode kernels can take it. They leave a state only after a span's last token."""
        return len(self.tokens) <= MAX_DECODE_TOKENS and not (self.snapshots or self.shows_image)


# (from, to) pairs by kind of page: "kv", "ssm" or "conv". No page is both read and written, or written twice.
Copies = dict[str, list[tuple[int, int]]]


@dataclass(slots=True)
class StepPlan:
    """The runner applies the fields in this order, after every earlier step."""

    revoked: list[Slot] = field(default_factory=list)  # expert slots taken away
    saves: Copies = field(default_factory=dict)  # from the pool to the host tier
    moves: Copies = field(default_factory=dict)  # within the pool
    restores: Copies = field(default_factory=dict)  # from the host tier to the pool
    granted: list[Slot] = field(default_factory=list)  # new, empty expert slots
    spans: list[Span] = field(default_factory=list)  # those of a single token come first
    streams: bool = False  # whether the pass is quicker by the stream lane than by the other two
    draft_passes: int = 0  # of the draft head, after sampling

    @property
    def verifies(self) -> bool:
        """Whether it has drafts. Then every span has one token besides, and samples."""
        return any(span.drafts for span in self.spans)


class Upcoming(NamedTuple):
    """A run of one request's known tokens that no step has planned yet."""

    tokens: "array[int]"  # all of the request's
    start: int
    stop: int


class Sampled(NamedTuple):
    """A token that counts: its request had neither ended nor been aborted."""

    index: int  # type: ignore[assignment]  # among the step's draws; hides `tuple.index`
    request_id: str
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # of the request's prompt
