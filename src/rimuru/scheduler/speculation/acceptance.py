"""How likely a draft is to be right, from how a drafter has lately done for all requests and for one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PRIOR_DRAFTS = 4  # as which a prior counts
_MOST_DRAFTS = 150  # that count at a level, or a large batch would leave a long memory
_PRIOR_MISSES = 3  # likewise, of the belief that a request is like the others
# Of any record, each step. It fades to the prior, so a drafter that did badly is tried again.
_KEPT_OF_OLDER_STEPS = 0.998
_KEPT_OF_OLDER_DRAFTS = 0.98  # of one request's record
_LEAST_CHANCE = 0.01  # of a miss, and of a hit


@dataclass(slots=True)
class Record:
    """One request's misses, and those that the others' rates would have led to."""

    missed: float = 0.0
    expected: float = 0.0

    @property
    def ratio(self) -> float:
        return (self.missed + _PRIOR_MISSES) / (self.expected + _PRIOR_MISSES)


@dataclass(slots=True)
class _Level:
    prior_misses: float
    misses: float  # their share, as `step` began
    missed: float = 0.0
    tried: float = 0.0
    step: int = 0  # up to which it has faded


class Acceptance:
    """One drafter's, by level: a draft's depth, or the length of the match that it continues.

    A draft counts only if those before it were right. Levels beyond the priors count as the last.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._levels = [_Level(_PRIOR_DRAFTS * (1 - prior), 1 - prior) for prior in priors]
        self._steps = 0

    def add(self, record: Record, level: int, is_right: bool) -> None:
        own = self._level(level)
        record.missed = _KEPT_OF_OLDER_DRAFTS * record.missed + (not is_right)
        record.expected = _KEPT_OF_OLDER_DRAFTS * record.expected + own.misses
        own.missed += not is_right
        own.tried += 1

    def finish_step(self, records: Sequence[Record] = ()) -> None:
        """`records` are of requests that may have had no drafts to learn from."""
        for record in records:
            record.missed *= _KEPT_OF_OLDER_STEPS
            record.expected *= _KEPT_OF_OLDER_STEPS
        self._steps += 1

    def first_chance(self, record: Record, level: int) -> float:
        """The first of one request's `chances`, before it is clipped."""
        return 1 - self._level(level).misses * record.ratio

    def chances(self, records: Sequence[Record], levels: Sequence[int], count: int) -> np.ndarray:
        """[request, count]: that a draft and all before it are right, from each request's level on."""
        by_level = np.array([self._level(level).misses for level in range(len(self._levels))])
        misses = by_level.take(np.add.outer(levels, np.arange(count)), mode="clip")
        ratios = np.array([[record.ratio] for record in records])
        return (1 - (misses * ratios).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)).cumprod(axis=1)

    def _level(self, level: int) -> _Level:
        """It fades only when it is used, so that a step which uses none costs nothing."""
        own = self._levels[level if level < len(self._levels) else -1]
        if own.step < self._steps:
            kept = min(_KEPT_OF_OLDER_STEPS, _MOST_DRAFTS / max(own.tried, 1))
            kept *= _KEPT_OF_OLDER_STEPS ** (self._steps - own.step - 1)
            own.missed, own.tried, own.step = own.missed * kept, own.tried * kept, self._steps
            own.misses = (own.missed + own.prior_misses) / (own.tried + _PRIOR_DRAFTS)
        return own
