"""Takes wrong drafts back out of requests, and out of a step that was planned before they were judged."""

from collections.abc import Mapping, Sequence

from rimuru.scheduler.plan import Span, StepPlan
from rimuru.scheduler.request import Request
from rimuru.scheduler.speculation.speculator import Speculator


def sampling_spans(plan: StepPlan, requests: list[Request]) -> dict[Request, Span]:
    """`requests` are those that the plan samples for."""
    return dict(zip(requests, (span for span in plan.spans if span.samples), strict=True))


def settle(
    speculator: Speculator,
    spans: Mapping[Request, Span],
    tokens: list[int],
    accepted: Sequence[int],
    later: Mapping[Request, Span],
) -> list[tuple[int, Request]]:
    """`tokens` has a draw for each row of `spans`. Returns the rows whose draws count."""
    draws, row = [], 0
    for (request, span), right in zip(spans.items(), accepted, strict=True):
        if span.drafts and request.pages:
            request.drop_drafts(span.drafts - right)
            speculator.learn(request, span.tokens[1:], right)
        if following := later.get(request):
            following.start -= span.drafts - right
            following.tokens[0] = tokens[row + right]
        draws += [(row + depth, request) for depth in range(1 + right)]
        row += len(span.tokens)
    return draws


def settle_end(speculator: Speculator, request: Request, later: Span | None) -> None:
    """No draft is accepted after one of the model's end tokens, so the state there can be cached."""
    has_ended = request.pages and request.tokens[-1] in speculator.end_tokens
    if has_ended and later and later.start + 1 == len(request.tokens):
        request.drop_drafts(later.drafts)
