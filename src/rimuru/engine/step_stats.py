"""Tells the governor and the speculator what the steps that have run took, and how they routed."""

import numpy as np
from torch import Tensor

from rimuru.engine.runner.runner import QueuedStep
from rimuru.experts.cache import ExpertCache
from rimuru.kernels.operands import Lane
from rimuru.kernels.streams import Marker, download
from rimuru.scheduler.policy.governor import Governor
from rimuru.scheduler.speculation.speculator import Speculator

_STEPS_BETWEEN_READS = 32  # of the scores, which have forgotten most of the last reading by then


class StepStats:
    """Waits for nothing: the scores come to the host behind a step, and are read a step or two later."""

    def __init__(
        self, governor: Governor, speculator: Speculator | None, cache: ExpertCache, counters: list[int]
    ) -> None:
        self._governor, self._speculator, self._cache = governor, speculator, cache
        self._decoded: QueuedStep | None = None  # the step before, if all its requests decoded
        self._order = np.array(cache.store.experts + cache.store.permanent, dtype=np.int64)
        self._misses, self._steps = _misses(counters), 0
        self._scores: tuple[Tensor, Marker] | None = None

    def record(self, launch: QueuedStep, seconds: float, counters: list[int]) -> None:
        cache, before, self._misses = self._cache, self._misses, _misses(counters)
        self._governor.observe(launch.plan, cache.slots, seconds, self._misses - before, _accepted(launch))
        if self._scores is not None and self._scores[1].is_passed():
            self._governor.forecast.popularity.learn(self._scores[0].numpy()[self._order])
            self._scores = None
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_READS == 0 and self._scores is None:
            self._scores = download(cache.scores), Marker(cache.pool.device)
        if self._speculator is not None:
            self._time_drafts(self._speculator, launch)

    def note_pause(self) -> None:
        self._decoded = None

    def _time_drafts(self, speculator: Speculator, launch: QueuedStep) -> None:
        """From one step's start to the next one's, since drafts also cost what lies between the two."""
        longest = launch.plan.spans[-1]  # since a prompt's come last
        decodes = len(longest.tokens) == 1 + longest.drafts and not longest.shows_image
        if decodes and (last := self._decoded) is not None:
            speculator.observe(
                last.plan, _accepted(last), self._cache.slots, launch.started.seconds_since(last.started)
            )
        self._decoded = launch if decodes else None


def _accepted(step: QueuedStep) -> int:
    return 0 if step.samples.accepted is None else int(step.samples.accepted.sum())


def _misses(counters: list[int]) -> int:
    return counters[Lane.FETCH] + counters[Lane.CPU] + counters[Lane.STREAM]
