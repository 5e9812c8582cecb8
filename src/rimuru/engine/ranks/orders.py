"""What rank 0 tells the others. It also sends each `StepPlan` that rearranges the pool, without its spans."""

from array import array
from typing import Any, NamedTuple, Self

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.distributed.meeting import Meeting
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span

_UNUSED = SamplingParams()  # only rank 0 samples


class Invitation(NamedTuple):
    """The first message to ranks that rank 0 has started."""

    meeting: Meeting
    source: ModelSource
    config: EngineConfig
    log_level: int


class Pass(NamedTuple):
    """A forward pass. Tuples pickle several times faster than spans, and say nothing about the requests."""

    lanes: int  # among `Runner.lanes`
    rows: list[tuple[int, list[int], int, "array[int]", Any, Any]]

    @classmethod
    def of(cls, spans: list[Span], lanes: int) -> Self:
        return cls(lanes, [(s.start, s.tokens, s.unread, s.pages, s.state, s.snapshots) for s in spans])

    def spans(self) -> list[Span]:
        return [Span("", *row[:4], _UNUSED, 0, *row[4:]) for row in self.rows]


class Rest:
    """No step is queued."""


class Stop:
    """The engine is closing."""
