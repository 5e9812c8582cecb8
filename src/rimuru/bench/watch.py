"""Samples /metrics while a load runs. Rimuru and vLLM count their running requests there; others may not."""

import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rimuru.bench.client import Endpoint
from rimuru.bench.counters import COUNTER_LAG_SECONDS, Activity, Occupancy, activity, occupancy
from rimuru.bench.errors import BenchError

_SAMPLE_SECONDS = 0.1
_MAX_POINTS = 1000


@dataclass(frozen=True)
class Point:
    seconds: float
    running: float
    pool_bytes: dict[str, float] | None


@dataclass(frozen=True)
class ServerView:
    mean_running: float
    peak_running: float
    preemptions: float | None
    steps: float | None
    timeline: list[Point]


class Watch:
    """Samples from entering to leaving. Times count from `origin`."""

    def __init__(self, endpoint: Endpoint, origin: float) -> None:
        self._endpoint = endpoint
        self._origin = origin
        self._samples: list[tuple[float, Occupancy]] = []
        self._first = self._last = ""  # scrapes
        self._left = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_left, daemon=True)

    def __enter__(self) -> "Watch":
        self._sample()
        self._first = self._last
        if self._samples:
            self._sampler.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._left.set()
        if self._samples and failure is None:
            self._sampler.join()
            time.sleep(COUNTER_LAG_SECONDS)
            self._sample()

    def activity(self) -> Activity | None:
        return activity([(self._first, self._last)])

    def view(self, start: float, end: float) -> ServerView | None:
        """The mean is over that span, which leaves out the time taken to prepare requests."""
        if len(self._samples) < 2:
            return None
        points = [Point(seconds, seen.running, seen.pool_bytes) for seconds, seen in self._samples]
        times, running = [point.seconds for point in points], [point.running for point in points]
        before, after = self._samples[0][1].preemptions, self._samples[-1][1].preemptions
        done = self.activity()
        inside = [start, *(seconds for seconds in times if start < seconds < end), end]
        levels = np.interp(inside, times, running)
        return ServerView(
            mean_running=float(np.average((levels[:-1] + levels[1:]) / 2, weights=np.diff(inside))),
            peak_running=max(running),
            preemptions=None if before is None or after is None else after - before,
            steps=done.steps if done else None,
            timeline=points[:: math.ceil(len(points) / _MAX_POINTS)],
        )

    def _sample_until_left(self) -> None:
        while not self._left.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        with suppress(BenchError):  # the requests tell whether the server is gone
            lines = (self._endpoint.get("/metrics") or "").splitlines()
            # Parsing the histograms too would take time from the threads that read tokens.
            scrape = "\n".join(line for line in lines if line.startswith(("rimuru:", "vllm:num_")))
            if seen := occupancy(scrape):
                self._samples.append((time.perf_counter() - self._origin, seen))
                self._last = scrape
