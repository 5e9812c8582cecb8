"""The figures of a load, from what happened to each of its requests. Times are in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rimuru.bench.watch import ServerView

_RECORDED = ("sent", "prompt_tokens", "max_tokens", "output_tokens", "ttft", "tpot", "e2el", "error")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    sent: float
    late: float  # by which it left after its time
    prompt_tokens: int
    max_tokens: int
    output_tokens: int = 0
    counted_by_server: bool = False
    short: bool = False  # by the server's word, since a count made from the text is too rough
    cut: bool = False  # by the end of the phase's duration
    ttft: float | None = None
    tpot: float | None = None
    e2el: float | None = None
    gaps: list[float] = field(default_factory=list)  # between chunks
    error: str | None = None
    status: int | None = None  # of a refusal


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


def spread(values: Sequence[float | None]) -> Spread | None:
    if not (known := [value for value in values if value is not None]):
        return None
    return Spread(float(np.mean(known)), *map(float, np.percentile(known, [50, 90, 99, 100])))


@dataclass(frozen=True, kw_only=True)
class PhaseResult:
    """Its fields are keys of the result file. Failed requests count in no figure."""

    name: str
    completed: int
    failed: int
    short: int  # replies that the server ended early
    cut: int  # replies that were still open at the end of the duration
    counted_by_server: bool
    seconds: float
    late_seconds: float
    prompt_tokens: int
    output_tokens: int
    request_throughput: float
    output_throughput: float
    ttft: Spread
    tpot: Spread | None
    itl: Spread | None
    e2el: Spread
    server: ServerView | None
    requests: list[dict[str, Any]]


def span(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """From the first request to the last reply."""
    return min(each.sent for each in outcomes), max(each.sent + (each.e2el or 0) for each in outcomes)


def summarise(name: str, outcomes: Sequence[Outcome], server: ServerView | None) -> PhaseResult:
    """At least one request must have been served."""
    served = [outcome for outcome in outcomes if outcome.error is None]
    ttft, e2el = spread([each.ttft for each in served]), spread([each.e2el for each in served])
    assert ttft and e2el
    start, end = span(outcomes)
    seconds = end - start
    output_tokens = sum(each.output_tokens for each in served)
    return PhaseResult(
        name=name,
        completed=len(served),
        failed=len(outcomes) - len(served),
        short=sum(each.short for each in served),
        cut=sum(each.cut for each in served),
        counted_by_server=all(each.counted_by_server or each.cut for each in served),
        seconds=seconds,
        late_seconds=max(each.late for each in outcomes),
        prompt_tokens=sum(each.prompt_tokens for each in served),
        output_tokens=output_tokens,
        request_throughput=sum(not each.cut for each in served) / seconds,
        output_throughput=output_tokens / seconds,
        ttft=ttft,
        tpot=spread([each.tpot for each in served]),
        itl=spread([gap for each in served for gap in each.gaps]),
        e2el=e2el,
        server=server,
        requests=[{key: getattr(each, key) for key in _RECORDED} for each in outcomes],
    )
