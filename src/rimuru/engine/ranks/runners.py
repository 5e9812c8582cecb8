"""Runners that stay in step: the leader sends each of its calls ahead, and the followers make the same.

So every rank has the same slots and the same bound on the empty ones, and a choice of lanes suits them all.
"""

from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from itertools import takewhile
from typing import Any

import torch

from rimuru.distributed.links import Links, restore
from rimuru.engine.runner.runner import QueuedStep, Runner
from rimuru.engine.sample.sampler import Extras, Samples
from rimuru.errors import EngineError, RimuruError
from rimuru.experts.runtime import ExpertRuntime
from rimuru.images import PromptImage
from rimuru.kernels.operands import Counters
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span, StepPlan

_UNUSED = SamplingParams()  # only rank 0 samples
# The types of a plan's fields that rearrange the pool.
_CHANGES = {
    field.name: field.type for field in takewhile(lambda field: field.name != "spans", fields(StepPlan))
}


def _pack(span: Span) -> list[Any]:
    """All that a forward pass needs. Pages go as hex, which is far quicker than a list of numbers."""
    snapshots = [(position, pages.tobytes().hex()) for position, pages in span.snapshots]
    pages, state = (bytes(each or b"").hex() for each in (span.pages, span.state))
    images = [(image.start, image.rows, image.columns, image.two_way) for image in span.images]
    return [
        span.start,
        span.tokens,
        span.unread,
        pages,
        state,
        snapshots,
        images,
        span.drafts,
        span.following,
    ]


def _unpack(
    start: int,
    tokens: list[int],
    unread: int,
    pages: str,
    state: str,
    snapshots: list[Any],
    images: list[Any],
    drafts: int,
    following: int,
) -> Span:
    kept = tuple((position, _pages(each)) for position, each in snapshots)
    shown = tuple(PromptImage(*each) for each in images)  # only rank 0 encodes
    return Span(
        "",
        start,
        tokens,
        unread,
        _pages(pages),
        _UNUSED,
        0,
        _pages(state) or None,
        kept,
        shown,
        drafts,
        following,
    )


def _pages(text: str) -> "array[int]":
    return array("i", bytes.fromhex(text))


class _RankRunner(Runner):
    def __init__(self, links: Links, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._links = links

    def finish(self, launch: QueuedStep) -> list[int]:
        counters = super().finish(launch)
        self._links.check()  # a collective that was aborted ends as if it had worked
        return counters

    def _prepare_stream(self) -> bool:
        """Tables differ, and with them the room for the buffers. The host has just waited anyway."""
        own = self._stream.left_empty if self._stream.prepare() else -1
        everyone = self._links.gather(own)
        self._stream.left_empty = max(everyone)
        return min(everyone) >= 0

    def _chosen(self, plan: StepPlan) -> torch.Tensor:
        """Where rank 0's sampling leaves what every rank needs."""
        if self.verifier is not None and plan.verifies:
            return self.verifier.outcome
        return self._sampler.sampled[: sum(span.samples for span in plan.spans)]

    def _share(self, tokens: torch.Tensor) -> None:
        """Spreads rank 0's tokens, where the others have zeros, and any rank's stalled CPU lane."""
        assert self._peers is not None
        stalled = self._context.counters[Counters.CPU_STALLED : Counters.CPU_STALLED + 1]
        self._peers.all_reduce_max(both := torch.cat((stalled, tokens)))
        stalled.copy_(both[:1])
        tokens.copy_(both[1:])


class LeadingRunner(_RankRunner):
    _in_pass = False  # the followers have been sent a pass whose collectives are not all queued here

    def rearrange(self, plan: StepPlan) -> None:
        if changes := {name: change for name in _CHANGES if (change := getattr(plan, name))}:
            self._links.send(["rearrange", changes])
        super().rearrange(plan)

    def rest(self) -> bool:
        self._links.send(["rest"])
        return super().rest()

    def recover(self) -> None:
        self._links.send(["recover"])
        super().recover()

    def dismiss(self) -> None:
        self.release_graphs()
        if self._in_pass:
            self._links.fail(EngineError("Rank 0 broke off a step"))
        with suppress(RimuruError):
            self._links.send(["stop"])

    def _choose_lanes(self, plan: StepPlan) -> ExpertRuntime:
        lanes = super()._choose_lanes(plan)
        self._in_pass = True
        self._links.send(
            ["launch", self.lanes.index(lanes), [_pack(span) for span in plan.spans], plan.draft_passes]
        )
        return lanes

    def _sample(self, plan: StepPlan, extras: Callable[[], Extras]) -> Samples:
        samples = super()._sample(plan, extras)
        self._share(self._chosen(plan))
        self._in_pass = False
        return samples


class FollowingRunner(_RankRunner):
    has_output_head = False

    def follow(self) -> None:
        """Until rank 0 closes. Like it, this waits for a step only once the next is queued."""
        in_flight = None
        while (call := self._links.receive()) != ["stop"]:
            match call:
                case ["rearrange", changes]:
                    self.rearrange(
                        StepPlan(**{name: restore(_CHANGES[name], changes[name]) for name in changes})
                    )
                case ["launch", lanes, spans, passes]:
                    self._leaders_lanes = self.lanes[lanes]
                    plan = StepPlan(spans=[_unpack(*span) for span in spans], draft_passes=passes)
                    earlier, in_flight = in_flight, self.launch(plan)
                    self._await(earlier)
                case ["rest"]:
                    self._await(in_flight)
                    in_flight = None
                    self.rest()
                case ["recover"]:
                    self.recover()
                case _:
                    raise EngineError("Rank 0 sent an unknown call: give every machine the same version")
        self._await(in_flight)

    def _await(self, launch: QueuedStep | None) -> None:
        if launch is not None:
            self.finish(launch)

    def _choose_lanes(self, plan: StepPlan) -> ExpertRuntime:
        return self._leaders_lanes

    def _sample(self, plan: StepPlan, extras: Callable[[], Extras]) -> Samples:
        self._share(self._chosen(plan).zero_())
        return Samples(torch.empty(0), torch.empty(0), [])
