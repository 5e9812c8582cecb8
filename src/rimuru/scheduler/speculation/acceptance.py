"""How likely a draft is to be right, from how a drafter has lately done for all requests and for one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PRIOR_DRAFTS = 4  # as which a prior counts
_MOST_DRAFTS = 150  # that count at a level, or a large batch would leave a long memory
_PRIOR_MISSES = 3  # likewise, of the belief that a request is like the others
# Of any record, each step. It fades to the prior, so a drafter that did badly is tried again.
_KEPT_OF_OLDER_STEPS = 0.995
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


class Acceptance:
    """One drafter's, by level: a draft's depth, or the length of the match that it continues.

    A draft counts only if those before it were right. Levels beyond the priors count as the last.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._prior_misses = _PRIOR_DRAFTS * (1 - np.array(priors))
        self._missed, self._tried = np.zeros((2, len(priors)))
        self._misses = 1 - np.array(priors)

    def add(self, record: Record, level: int, is_right: bool) -> None:
        level = min(level, len(self._tried) - 1)
        record.missed = _KEPT_OF_OLDER_DRAFTS * record.missed + (not is_right)
        record.expected = _KEPT_OF_OLDER_DRAFTS * record.expected + self._misses[level]
        self._missed[level] += not is_right
        self._tried[level] += 1

    def finish_step(self, records: Sequence[Record] = ()) -> None:
        """`records` are of requests that may have had no drafts to learn from."""
        for record in records:
            record.missed *= _KEPT_OF_OLDER_STEPS
            record.expected *= _KEPT_OF_OLDER_STEPS
        kept = np.minimum(_KEPT_OF_OLDER_STEPS, _MOST_DRAFTS / np.maximum(self._tried, 1))
        self._missed *= kept
        self._tried *= kept
        self._misses = (self._missed + self._prior_misses) / (self._tried + _PRIOR_DRAFTS)

    def chances(self, records: Sequence[Record], levels: Sequence[int], count: int) -> np.ndarray:
        """[request, count]: that a draft and all before it are right, from each request's level on."""
        misses = self._misses.take(np.add.outer(levels, np.arange(count)), mode="clip")
        ratios = np.array([[record.ratio] for record in records])
        return (1 - (misses * ratios).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)).cumprod(axis=1)
