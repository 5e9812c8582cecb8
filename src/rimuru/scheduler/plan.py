"""One step, as the scheduler hands it to the runner. Pages are addresses in `PAGE_UNIT`s."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from rimuru.memory.allocator import Slot
from rimuru.records import FinishReason
from rimuru.sampling import SamplingParams

MAX_DECODE_TOKENS = 8  # of one request, in a step that replays a graph


@dataclass(slots=True)
class Span:
    """A run of one request's tokens. A snapshot: it stays valid whatever then happens to the request."""

    request_id: str
    start: int  # position of the first token
    # A negative entry is a token that is still being sampled: `~entry` is its index among the sampling
    # spans of the step before.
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

    @property
    def samples(self) -> bool:
        return self.unread == 0

    @property
    def decodes(self) -> bool:
        """Whether the decode kernels can take it. They leave a state only after a span's last token."""
        return len(self.tokens) <= MAX_DECODE_TOKENS and not self.snapshots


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


class Sampled(NamedTuple):
    """A token that counts: its request had neither ended nor been aborted."""

    index: int  # type: ignore[assignment]  # among the step's sampling spans; hides `tuple.index`
    request_id: str
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # of the request's prompt
