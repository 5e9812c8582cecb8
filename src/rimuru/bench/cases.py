"""The workloads. They are fixed, so that figures compare between releases and between engines."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rimuru.bench.client import Endpoint
from rimuru.bench.counters import COUNTER_LAG_SECONDS, Activity, Scrapes, activity, held_by_prefixes
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.fixed_reply import FixedReply
from rimuru.bench.flight import GREEDY, Flight
from rimuru.bench.timing import decode_rate, longest_gap
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.workloads import LOAD_KINDS

_LARGEST = {"decode": 1024} | dict.fromkeys(("prefill", "pause", "prefix", "context"), 1 << 20)

_DECODE_PROMPT = 256
_AGENT_PROMPT, _AGENT_REPLY = 32_000, 256
_AGENT_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1}
_WARM_UP_SECONDS = 2.0
_PAUSE_STREAMS = 8
_PAUSE_REPLY = 2048  # more than a pause case uses: its streams are cancelled
_PAUSE_MARGIN = 8  # chunks that every stream receives before the long prompt, and again after its token
_NEW_TOKENS = 100  # after a prefix
_PREFIX_RUNS = 3
_SETTLE_SECONDS = 1.0  # for an idle server to put a prefix where it would keep it


class Case(NamedTuple):
    kind: str
    size: int

    def __str__(self) -> str:
        return self.kind if self == _AGENT else f"{self.kind}-{self.size}"


_AGENT = Case("agent", _AGENT_PROMPT)


def parse_cases(text: str) -> list[Case | str]:
    """A load case is given by its kind alone."""
    cases: list[Case | str] = []
    for name in text.split(","):
        word = name.strip().lower()
        if word in LOAD_KINDS:
            cases.append(word)
            continue
        if word == _AGENT.kind:
            cases.append(_AGENT)
            continue
        match = re.fullmatch(r"([a-z]+)-([0-9]{1,9})", word)
        if match is None or not 1 <= int(match[2]) <= _LARGEST.get(match[1], 0):
            known = ", ".join(f"{kind}-1 to {kind}-{largest}" for kind, largest in _LARGEST.items())
            raise BenchError(
                f"--cases names {name!r}: use {known}, {_AGENT}, {', '.join(LOAD_KINDS)}, separated by commas"
            )
        cases.append(Case(match[1], int(match[2])))
    return cases


@dataclass(frozen=True)
class PrefixUse:
    """Of one request. Each is None if the server does not say."""

    cached_tokens: int | None
    pool_bytes: float | None  # that all prefixes held just before


@dataclass(frozen=True)
class Measurement:
    """A case's figure, and the span of time that `activity` describes."""

    figure: float
    runs: list[float]  # the figure of each repetition
    ttft_seconds: float
    activity: Activity | None = None
    seconds: float = 0.0
    tokens: float = 0.0  # decoded or read in that span
    requests: int = 1  # in each of its steps
    prefix: list[PrefixUse] | None = None  # for each of `runs`


class Load:
    """Runs the cases that send token ids. Outside a prefix case, every prompt is a new one of `runs`."""

    def __init__(
        self, endpoint: Endpoint, model: str, runs: TokenRuns, checked: bool, decode_steps: int | None
    ) -> None:
        self._endpoint = endpoint
        self._model = model
        self._runs = runs
        self._checked = checked
        self._decode_steps = decode_steps

    def warm_up(self) -> None:
        with self._flight(16, prompt=32, reply=64) as flight:
            flight.finish(_WARM_UP_SECONDS)
        self._drain()

    def run(self, case: Case) -> Measurement:
        self._runs.begin(str(case))
        kinds: dict[str, Callable[[int], Measurement]] = {
            "decode": self._decode,
            "agent": partial(self._context, sampling=_AGENT_SAMPLING),
            "context": self._context,
            "prefill": self._prefill,
            "pause": self._pause,
            "prefix": self._prefix,
        }
        try:
            return kinds[case.kind](case.size)
        except CaseError:
            self._drain()
            raise

    def _decode(self, count: int) -> Measurement:
        if self._decode_steps is None:
            reply, repeats = 256 if count <= 16 else 48, 8 if count == 1 else 1
        else:
            reply, repeats = self._decode_steps + 1, 1
        return self._decoding([self._flight(count, _DECODE_PROMPT, reply) for _ in range(repeats)])

    def _context(self, length: int, sampling: Mapping[str, float] = GREEDY) -> Measurement:
        stream = self._stream(self._runs.new_prompt(length), _AGENT_REPLY)
        return self._decoding([Flight(self._endpoint, self._model, [stream], sampling)])

    def _decoding(self, in_turn: list[Flight]) -> Measurement:
        flights, windows = zip(*map(self._decode_once, in_turn), strict=True)
        count = len(flights[0])
        rates = [decode_rate(streams) for streams in flights]
        done = activity(windows)
        # Each step gives every stream a token, besides drafts. That times a step better than scrapes would.
        tokens = count * done.steps + done.accepted_drafts if done else 0.0
        return Measurement(
            figure=statistics.fmean(rates),
            runs=rates,
            ttft_seconds=statistics.fmean(stream.ttft for streams in flights for stream in streams),
            activity=done,
            seconds=tokens / statistics.harmonic_mean(rates),
            tokens=tokens,
            requests=count,
        )

    def _decode_once(self, flight: Flight) -> tuple[list[FixedReply], Scrapes]:
        with flight:
            # Counters follow their step's tokens, so only a second token shows that they hold the prompts.
            flight.wait(lambda: all(len(stream.times) > 1 or stream.done for stream in flight.streams))
            before = self._scrape()
            flight.wait(lambda: any(stream.done for stream in flight.streams))
            after = self._scrape()
            flight.finish()
        return flight.streams, (before, after)

    def _prefill(self, length: int) -> Measurement:
        runs, before = [], self._scrape(COUNTER_LAG_SECONDS)
        for _ in range(5 if length <= 2048 else 3 if length <= 8192 else 1):
            ttft = self._first_token(length).ttft
            after = self._scrape(COUNTER_LAG_SECONDS)
            runs.append((ttft, (before, after)))
            before = after
        ttft, window = sorted(runs)[len(runs) // 2]
        return Measurement(
            figure=length / ttft,
            runs=[length / seconds for seconds, _ in runs],
            ttft_seconds=ttft,
            activity=activity([window]),
            seconds=ttft,
            tokens=length,
        )

    def _pause(self, length: int) -> Measurement:
        with self._flight(_PAUSE_STREAMS, _DECODE_PROMPT, _PAUSE_REPLY) as flight:
            _let_advance(flight)
            newcomer = self._first_token(length)
            _let_advance(flight)
        self._drain()
        gap = longest_gap(flight.streams, since=newcomer.sent)
        return Measurement(figure=gap, runs=[gap], ttft_seconds=newcomer.ttft)

    def _prefix(self, length: int) -> Measurement:
        prefix = self._first_token(length).prompt
        runs, uses = [], []
        for _ in range(_PREFIX_RUNS):
            before = self._scrape(_SETTLE_SECONDS)
            stream = self._alone(prefix + self._runs.new_prompt(_NEW_TOKENS))
            runs.append((stream.ttft, (before, self._scrape(COUNTER_LAG_SECONDS))))
            uses.append(PrefixUse(stream.cached_tokens, held_by_prefixes(before)))
        ttft, window = sorted(runs)[len(runs) // 2]
        return Measurement(
            figure=ttft,
            runs=[seconds for seconds, _ in runs],
            ttft_seconds=ttft,
            activity=activity([window]),
            seconds=ttft,
            prefix=uses,
        )

    def _first_token(self, length: int) -> FixedReply:
        stream = self._alone(self._runs.new_prompt(length))
        if (stream.cached_tokens or 0) > 1:  # another run's prompt may share the first by chance
            raise CaseError(
                f"The server had {stream.cached_tokens} tokens of a new prompt cached, so its time would "
                "mislead: run the case again, or restart the server"
            )
        return stream

    def _alone(self, prompt: list[int]) -> FixedReply:
        with Flight(self._endpoint, self._model, [self._stream(prompt, reply=1)]) as flight:
            flight.finish()
        return flight.streams[0]

    def _drain(self) -> None:
        """Waits out the steps that cancelled requests left queued."""
        self._first_token(1)

    def _scrape(self, delay: float = 0.0) -> str:
        time.sleep(delay)
        return self._endpoint.get("/metrics") or ""

    def _flight(self, count: int, prompt: int, reply: int) -> Flight:
        streams = [self._stream(self._runs.new_prompt(prompt), reply) for _ in range(count)]
        return Flight(self._endpoint, self._model, streams)

    def _stream(self, prompt: list[int], reply: int) -> FixedReply:
        return FixedReply(
            prompt, reply, self._runs.run_from(prompt[-1] + 1, reply) if self._checked else None
        )


def _let_advance(flight: Flight) -> None:
    streams = flight.streams
    goals = [len(stream.times) + _PAUSE_MARGIN for stream in streams]
    flight.wait(
        lambda: (
            any(stream.done for stream in streams)
            or all(len(stream.times) >= goal for stream, goal in zip(streams, goals, strict=True))
        )
    )
    if any(stream.done for stream in streams):
        raise CaseError(
            f"A stream used up its {_PAUSE_REPLY} tokens before the case ended: the server must run "
            f"{_PAUSE_STREAMS} streams and the long prompt at once, so give it more memory or shorten that"
        )
