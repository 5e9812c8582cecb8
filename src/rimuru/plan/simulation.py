"""Runs a workload through the real scheduler and allocator, on a clock that the cost model moves."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Protocol

from rimuru.errors import RequestError
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.plan.fit import Fit
from rimuru.plan.speed import Speeds
from rimuru.records import BLOCK_TOKENS
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.scheduler import BatchLimits, Scheduler

_MOST_POINTS = 1000  # in a timeline, which is thinned by half whenever it has more


class SimulatedArrival(Protocol):
    @property
    def seconds(self) -> float: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...
    @property
    def blocks(self) -> tuple[int, ...]: ...


class SimulatedPoint(NamedTuple):
    seconds: float
    pool_bytes: dict[str, int]


@dataclass(frozen=True)
class PhaseOutcome:
    """Of one phase. A mean is `None` if no request had such a time."""

    requests: int
    refused: int  # longer than the longest context
    seconds: float
    output_tokens: int
    mean_ttft_seconds: float | None
    mean_tpot_seconds: float | None
    peak_running: int
    preemptions: int


@dataclass
class _Reply:
    sent: float
    first: float = 0.0
    last: float = 0.0
    tokens: int = 0


@dataclass
class _Timeline:
    points: list[SimulatedPoint] = field(default_factory=list)
    gap: float = 0.0

    def add(self, point: SimulatedPoint) -> None:
        """The last point always moves to the present, until it is a gap after the one before."""
        points = self.points
        if len(points) > 1 and points[-1].seconds - points[-2].seconds < self.gap:
            points.pop()
        points.append(point)
        if len(points) > _MOST_POINTS:
            self.points, self.gap = points[::2], 2 * point.seconds / _MOST_POINTS


class Simulation:
    """One server, which keeps its cached prefixes and its experts from phase to phase."""

    def __init__(self, fit: Fit, speeds: Speeds) -> None:
        needs, geometry = fit.needs, fit.needs.geometry
        self._fit, self._speeds = fit, speeds
        self._page_bytes = {"kv": geometry.kv_bytes, "ssm": geometry.ssm_bytes, "conv": geometry.conv_bytes}
        tier_pages = fit.tier_bytes // geometry.huge_bytes
        self._governor = speeds.new_governor()
        self.scheduler = Scheduler(
            Allocator(geometry, fit.pool_bytes // geometry.huge_bytes),
            needs.experts,
            make_adjuster(fit.config, needs.experts),
            BatchLimits(needs.max_model_len, fit.pass_tokens, None),
            state=needs.state,
            prefix_caching=True,
            host=Allocator(geometry, tier_pages) if tier_pages else None,
            governor=self._governor,
        )
        self._now = 0.0
        self._filled = float(self.scheduler.slot_count)  # a granted slot is empty until the bus fills it
        self._texts: dict[Hashable, int] = {}  # the one token that spells each block or prompt
        self._sent = 0
        self._read_ahead = 0.0  # seconds for which the last step read the next one's n-gram rows
        self._timeline = _Timeline([SimulatedPoint(0.0, self.scheduler.pool_bytes())])

    @property
    def timeline(self) -> list[SimulatedPoint]:
        return self._timeline.points

    def run(
        self, arrivals: Sequence[SimulatedArrival], in_turn: bool, ended: Callable[[], object]
    ) -> PhaseOutcome:
        """With `in_turn`, each request waits for the reply before it. `ended` is called for each."""
        scheduler, start, preemptions = self.scheduler, self._now, self.scheduler.preemptions
        coming, peak = deque(arrivals), 0
        replies: dict[str, _Reply] = {}
        while coming or scheduler.busy:
            while coming and start + coming[0].seconds <= self._now and not (in_turn and scheduler.busy):
                arrival = coming.popleft()
                if (name := self._send(arrival)) is None:
                    ended()
                else:
                    replies[name] = _Reply(self._now if in_turn else start + arrival.seconds)
            plan = scheduler.schedule()
            peak = max(peak, scheduler.num_running)
            self._take_time(plan)
            if coming and not scheduler.busy and plan == StepPlan():
                self._idle(max(start + coming[0].seconds, self._now))
            self._timeline.add(SimulatedPoint(self._now, scheduler.pool_bytes()))
            for sampled in scheduler.commit(plan, [0] * sum(span.samples for span in plan.spans)):
                reply = replies[sampled.request_id]
                reply.first, reply.last, reply.tokens = reply.first or self._now, self._now, reply.tokens + 1
                if sampled.finish_reason:
                    ended()
        waits = [reply.first - reply.sent for reply in replies.values()]
        paces = [(each.last - each.first) / (each.tokens - 1) for each in replies.values() if each.tokens > 1]
        return PhaseOutcome(
            requests=len(arrivals),
            refused=len(arrivals) - len(replies),
            seconds=self._now - start,
            output_tokens=sum(reply.tokens for reply in replies.values()),
            mean_ttft_seconds=fmean(waits) if waits else None,
            mean_tpot_seconds=fmean(paces) if paces else None,
            peak_running=peak,
            preemptions=scheduler.preemptions - preemptions,
        )

    def _send(self, arrival: SimulatedArrival) -> str | None:
        """The request's id, unless it is refused."""
        self._sent += 1
        name, length = str(self._sent), arrival.prompt_tokens
        prompt: list[int] = []
        for block in arrival.blocks or [name] * -(-length // BLOCK_TOKENS):
            prompt += [self._texts.setdefault(block, len(self._texts) + 1)] * BLOCK_TOKENS
        params = SamplingParams(max_tokens=arrival.output_tokens)
        try:
            self.scheduler.add(name, prompt[:length], params, 0, frozenset())
        except RequestError:
            return None
        return name

    def _take_time(self, plan: StepPlan) -> None:
        bus, slots = self._speeds.rates.bus, self.scheduler.slot_count
        for copies in (plan.saves, plan.restores):
            self._now += sum(len(pairs) * self._page_bytes[kind] for kind, pairs in copies.items()) / bus
        self._filled = min(self._filled, slots)
        if not plan.spans:
            return
        contexts = [span.start + 1 for span in plan.spans if len(span.tokens) == 1]
        chunks = [(len(span.tokens), span.start) for span in plan.spans if len(span.tokens) > 1]
        step = self._speeds.step(
            len(contexts), fmean(contexts or [0]), chunks, round(self._filled), plan.streams
        )
        seconds = self._await_table(sum(tokens for tokens, _ in chunks), step.seconds) + step.seconds
        self._governor.observe(plan, slots, seconds, step.misses)
        self._now += seconds
        self._filled = min(self._filled + min(step.misses, self._copies_in(step.seconds)), slots)

    def _await_table(self, prompt: int, computing: float) -> float:
        waited = self._speeds.table_seconds(prompt, self._read_ahead) if prompt else 0.0
        upcoming = self.scheduler.upcoming() if prompt and self._fit.spec.ngram_blocks else []
        tokens = sum(stop - start for _, start, stop in upcoming)
        self._read_ahead = tokens and min(self._speeds.table_seconds(tokens), computing)
        return waited

    def _idle(self, until: float) -> None:
        self._timeline.add(SimulatedPoint(self._now, self.scheduler.pool_bytes()))
        self._filled = min(self._filled + self._copies_in(until - self._now), self.scheduler.slot_count)
        self._now = until

    def _copies_in(self, seconds: float) -> float:
        return seconds * self._speeds.rates.bus / self._fit.slots.slot_bytes
