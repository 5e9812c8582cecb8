"""Which requests the load cases send, and when."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import NamedTuple

from rimuru import config
from rimuru.bench.errors import BenchError
from rimuru.bench.traces import MAX_SPAN_DAYS, Arrival, read_trace
from rimuru.text.sharegpt import read_conversations

LOAD_KINDS = ("sharegpt", "trace", "burst", "tide")

_SEED = 0
_DEFAULT_PROMPTS = 1000
_MAX_PROMPTS = 100_000
_MAX_RATES = 32
_BURST_REQUESTS = 256


class Phase(NamedTuple):
    name: str
    arrivals: list[Arrival]
    in_turn: bool = False  # each request waits for the reply before it
    duration: float | None = None  # after which the open replies are cut


class LoadCase(NamedTuple):
    name: str
    phases: list[Phase]
    rate: float | None = None  # requests a second, if one was asked for
    fixed: bool = False  # its figures mean something only if every request is served in full

    def __str__(self) -> str:
        return self.name


_LULL = [Arrival(0, 256, 256)] * 4
_TIDE = LoadCase(
    "tide",
    [
        Phase("first lull", _LULL, in_turn=True),
        Phase("flood", [Arrival(0, 512, 64)] * 256),
        Phase("second lull", _LULL, in_turn=True),
    ],
    fixed=True,
)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The flags of the same names, with None for those not given."""

    dataset_path: str | None = None
    trace_path: str | None = None
    num_prompts: int | None = None
    request_rate: str | None = None
    burstiness: float | None = None
    duration: float | None = None
    tokenizer: str | None = None
    endpoint: str | None = None

    def check(self, kinds: Collection[str]) -> None:
        """Refuses a flag that none of these cases would heed, and a case that lacks its file."""
        for name, users in (
            ("dataset_path", ("sharegpt", "burst")),
            ("trace_path", ("trace",)),
            ("num_prompts", ("sharegpt", "trace")),
            ("request_rate", ("sharegpt", "trace")),
            ("burstiness", ("sharegpt",)),
            ("duration", ("sharegpt", "trace")),
            ("tokenizer", LOAD_KINDS),
            ("endpoint", LOAD_KINDS),
        ):
            flag, given = config.flag(name), getattr(self, name) is not None
            used = [kind for kind in users if kind in kinds]
            if given and not used:
                raise BenchError(
                    f"{flag} is for {' or '.join(users)}: add such a case to --cases, or drop it"
                )
            if used and not given and name.endswith("_path"):
                raise BenchError(f"The case {used[0]} needs a file: give {flag}")
        if self.num_prompts is not None and not 1 <= self.num_prompts <= _MAX_PROMPTS:
            raise BenchError(f"--num-prompts is {self.num_prompts}: use 1 to {_MAX_PROMPTS}")
        if self.duration is not None and not 0.1 <= self.duration <= MAX_SPAN_DAYS * 86400:
            raise BenchError(f"--duration is {self.duration}: use 0.1 seconds to {MAX_SPAN_DAYS} days")
        rates = self.rates()
        if self.burstiness is not None:
            if not 0.01 <= self.burstiness <= 100:
                raise BenchError(f"--burstiness is {self.burstiness}: use 0.01 to 100")
            if set(rates) <= {None, math.inf}:
                raise BenchError(
                    "--burstiness shapes the gaps between requests: give a finite --request-rate"
                )

    def rates(self) -> list[float | None]:
        if self.request_rate is None:
            return [None]
        try:
            rates = [float(text) for text in self.request_rate.split(",")]
        except ValueError:
            rates = []
        if not (0 < len(rates) <= _MAX_RATES and all(rate >= 0.001 for rate in rates)):
            raise BenchError(
                f"--request-rate is {self.request_rate!r}: give requests a second, from 0.001 to inf, "
                f"or up to {_MAX_RATES} rates as in 0.5,1,2"
            )
        return [*rates]


class Workloads:
    """Reads the files that `options` name. `notes` say where a file does not give what was asked for."""

    def __init__(self, options: LoadOptions, count_tokens: Callable[[str], int]) -> None:
        self._options = options
        self._count_tokens = count_tokens
        self.notes: list[str] = []
        self._conversations = read_conversations(options.dataset_path) if options.dataset_path else []
        self._trace = read_trace(Path(options.trace_path)) if options.trace_path else []

    def cases(self, kind: str) -> list[LoadCase]:
        """One for each rate."""
        if kind == "tide":
            return [_TIDE]
        if kind == "burst":
            return [LoadCase(kind, [Phase(kind, self._sharegpt(_BURST_REQUESTS))], fixed=True)]
        if kind == "trace":
            arrivals = self._recorded()
        else:
            arrivals = self._sharegpt(self._options.num_prompts or _DEFAULT_PROMPTS)
            if self._options.request_rate:
                arrivals = _with_random_gaps(arrivals, self._options.burstiness or 1)
        cases = []
        for rate in self._options.rates():
            name = kind if rate is None else f"{kind}@{rate:g}"
            phase = self._within_duration(name, arrivals if rate is None else _at_rate(arrivals, rate))
            cases.append(LoadCase(name, [phase], None if rate == math.inf else rate))
        return cases

    def _within_duration(self, name: str, arrivals: list[Arrival]) -> Phase:
        if (duration := self._options.duration) is None:
            return Phase(name, arrivals)
        if 0 < arrivals[-1].seconds < duration:
            self.notes.append(
                f"The requests of {name} run out after {arrivals[-1].seconds:.1f} s of --duration"
            )
        return Phase(name, [each for each in arrivals if each.seconds < duration], duration=duration)

    def _sharegpt(self, count: int) -> list[Arrival]:
        """The choice that `vllm bench serve` makes with its default seed."""
        pairs = [(turns[0][1], turns[1][1]) for turns in self._conversations if len(turns) >= 2]
        random.Random(_SEED).shuffle(pairs)
        length = self._count_tokens
        sized = (Arrival(0, length(prompt), length(reply), text=prompt) for prompt, reply in pairs)
        chosen = [*islice(filter(_is_kept, sized), count)]
        if not chosen:
            raise BenchError(
                f"No conversation in {self._options.dataset_path} starts with a prompt of 4 to 1,024 "
                "tokens and a reply of 4 or more, at most 2,048 together: give another --dataset-path"
            )
        if len(chosen) < count:
            self.notes.append(
                f"Only {len(chosen)} conversations pass the filter: they are repeated to make {count}"
            )
        return [*islice(cycle(chosen), count)]

    def _recorded(self) -> list[Arrival]:
        held, count = len(self._trace), self._options.num_prompts
        if count is None and held > _MAX_PROMPTS:
            raise BenchError(f"The trace has {held:,} requests: give --num-prompts, up to {_MAX_PROMPTS}")
        if count is not None and count > held:
            self.notes.append(f"The trace has only {held} requests, fewer than --num-prompts")
        return self._trace[:count]


def _is_kept(pair: Arrival) -> bool:
    prompt, output = pair.prompt_tokens, pair.output_tokens
    return 4 <= prompt <= 1024 and output >= 4 and prompt + output <= 2048


def _with_random_gaps(arrivals: list[Arrival], burstiness: float) -> list[Arrival]:
    """Gaps from the gamma distribution of that shape, which at 1 makes a Poisson process."""
    draw = random.Random(_SEED)
    times = accumulate((draw.gammavariate(burstiness, 1) for _ in arrivals[1:]), initial=0.0)
    return [replace(arrival, seconds=time) for arrival, time in zip(arrivals, times, strict=True)]


def _at_rate(arrivals: list[Arrival], rate: float) -> list[Arrival]:
    """Stretches time until the mean gap is 1 / `rate`."""
    span, wanted = arrivals[-1].seconds, (len(arrivals) - 1) / rate
    if wanted > MAX_SPAN_DAYS * 86400:
        raise BenchError(f"--request-rate {rate:g} would take over {MAX_SPAN_DAYS} days: lower --num-prompts")
    if wanted and not span:
        raise BenchError("These requests all arrive at once: drop --request-rate, or raise --num-prompts")
    return [
        replace(arrival, seconds=arrival.seconds / span * wanted if span else 0.0) for arrival in arrivals
    ]
