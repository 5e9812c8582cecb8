"""What drafts add to a decode step: the cost model's parts, each weighed by the steps that have run."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rimuru.scheduler.policy.forecast import Forecast, on_grid

_ROWS_PER_REQUEST = np.array([1, 2, 4, 8])  # at which the cost model is asked
_REQUESTS_PER_DRAFT = 0.7  # in the experts that it touches: a wrong one routes like an unrelated token
_LEAST_DRAFT_SHARE = 0.08  # of a plain step, for a draft for each request. A tiny part would be slow to weigh
_VERIFYING_SHARE, _WAITING_SHARE = 0.08, 0.2  # of a plain step: replaying states; waiting for the host
_KEPT_OF_OLDER_STEPS = 0.997
_STIFFNESS = 0.03  # the variance of a step's relative time, over that of a part's weight
_FIRST_STEPS, _STEPS_BETWEEN_FITS = 12, 4
_PLAIN_STEPS_BETWEEN_FITS = 64  # while nobody asks for the weights, which then only bound a surprise
_MOST_SURPRISE = 2.5  # a step that is slower still was held up by something else
_LEAST_WEIGHT = 0.05
_on_grid = lru_cache(maxsize=256)(on_grid)


class DecodeLoad(NamedTuple):
    requests: int
    tokens: int  # their lengths together
    slots: int


class _Fit:
    """Least squares with forgetting. A part that the steps say nothing about weighs as the first does."""

    def __init__(self, parts: int) -> None:
        differences = np.eye(parts)[1:] - np.eye(parts)[0]
        self._prior = _STIFFNESS * differences.T @ differences
        self._squares, self._products = np.zeros((parts, parts)), np.zeros(parts)
        self._weights, self._steps, self._fitted_steps = np.ones(parts), 0, 0
        self._first_scales: list[float] = []
        self._longest_plain = math.inf
        self._plain_steps, self._plain_sum = 0, 0.0  # that are not in the arrays yet

    def weights(self) -> np.ndarray:
        if self._steps >= self._fitted_steps + _STEPS_BETWEEN_FITS:
            self._take_plain()
            weights = np.linalg.solve(self._squares + self._prior, self._products)
            self._weights = weights.clip(_LEAST_WEIGHT * weights.max())
            self._longest_plain = _MOST_SURPRISE * float(self._weights[0])
            self._fitted_steps = self._steps - self._steps % _STEPS_BETWEEN_FITS
        return self._weights

    def add(self, parts: np.ndarray, seen: float) -> None:
        if self._is_starting(seen / float(parts.sum())):
            return
        seen = min(seen, _MOST_SURPRISE * float(parts @ self.weights()))
        self._take_plain()
        self._squares = _KEPT_OF_OLDER_STEPS * self._squares + np.outer(parts, parts)
        self._products = _KEPT_OF_OLDER_STEPS * self._products + seen * parts
        self._steps += 1

    def add_plain(self, seen: float) -> None:
        """As `add` for a step that has only the first part, but with no work on arrays."""
        if self._is_starting(seen):
            return
        self._plain_sum = _KEPT_OF_OLDER_STEPS * self._plain_sum + min(seen, self._longest_plain)
        self._plain_steps += 1
        self._steps += 1
        if self._plain_steps == _PLAIN_STEPS_BETWEEN_FITS:
            self.weights()

    def _is_starting(self, scale: float) -> bool:
        """The first steps load kernels and cold experts, so they only set the scale for a surprise."""
        if len(self._first_scales) == _FIRST_STEPS:
            return False
        self._first_scales.append(scale)
        self._weights[:] = least = min(self._first_scales)
        self._longest_plain = _MOST_SURPRISE * least
        return True

    def _take_plain(self) -> None:
        if self._plain_steps:
            kept = _KEPT_OF_OLDER_STEPS**self._plain_steps
            self._squares *= kept
            self._products *= kept
            self._squares[0, 0] += (1 - kept) / (1 - _KEPT_OF_OLDER_STEPS)
            self._products[0] += self._plain_sum
            self._plain_steps, self._plain_sum = 0, 0.0


class StepTimes:
    """A step has six parts: itself without drafts, verifying at all, right drafts, wrong ones, passes of the
    head, and the wait for the next lookup.

    A wrong draft's experts are needed by no later token, so it may cost more than a right one.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self._fits = [_Fit(6) for _ in range(16)]  # by the bit length of the request count
        self._by_rows = lru_cache(maxsize=256)(self._estimate)

    def relative(
        self, load: DecodeLoad, drafts: np.ndarray, right: np.ndarray, passes: np.ndarray | int, waits: bool
    ) -> np.ndarray:
        """The times of steps with so many drafts, of which so many are right, in a common unit."""
        _, parts = self._parts(load, drafts, right, passes, waits)
        return self._fits[load.requests.bit_length()].weights() @ parts

    def observe(
        self, load: DecodeLoad, drafts: int, right: int, passes: int, waits: bool, seconds: float
    ) -> None:
        """`seconds` run from a step's start to the next one's."""
        fit = self._fits[load.requests.bit_length()]
        if drafts or passes:
            plain, parts = self._parts(load, np.array([drafts]), np.array([right]), passes, waits)
            fit.add(parts[:, 0], seconds / plain)
        else:
            by_rows, _, state = self._seconds(load)
            fit.add_plain(seconds / (by_rows[0] + state))

    def _seconds(self, load: DecodeLoad) -> tuple[list[float], float, float]:
        """Those of `_estimate`, and those of reading the requests' state."""
        forecast, (requests, tokens, slots) = self._forecast, load
        seconds, head = self._by_rows(_on_grid(requests), _on_grid(forecast.absent(slots)))
        return seconds, head, forecast.costs.state_seconds(requests, tokens / requests)

    def _parts(
        self, load: DecodeLoad, drafts: np.ndarray, right: np.ndarray, passes: np.ndarray | int, waits: bool
    ) -> tuple[float, np.ndarray]:
        """A plain step's seconds, and [part, step] as shares of those."""
        seconds, head, state = self._seconds(load)
        plain, rows = seconds[0] + state, 1 + drafts / load.requests
        extra = (np.interp(rows, _ROWS_PER_REQUEST, seconds) + rows * state) / plain - 1
        extra = np.maximum(extra, _LEAST_DRAFT_SHARE * (rows - 1))
        parts = np.empty((6, len(drafts)))
        parts[0], parts[1] = 1, _VERIFYING_SHARE * (drafts > 0)
        parts[2] = extra * right / np.maximum(drafts, 1)
        parts[3], parts[4] = extra - parts[2], passes * head / plain
        parts[5] = _WAITING_SHARE * waits * (drafts > 0)
        return plain, parts

    def _estimate(self, requests: int, absent: int) -> tuple[list[float], float]:
        """Without the requests' state: a step's seconds at `_ROWS_PER_REQUEST`, and a pass of the head's."""
        forecast, seconds = self._forecast, []
        for rows in _ROWS_PER_REQUEST.tolist():
            alike = requests * (1 + _REQUESTS_PER_DRAFT * (rows - 1))
            seconds.append(forecast.costs.decode_seconds(requests * rows, 0, forecast.traffic(alike, absent)))
        model, rates = forecast.costs.model, forecast.costs.rates
        logits = 2 * model.head_weights * max(1 / rates.gpu_read, requests / rates.gpu_flops)
        return seconds, logits + seconds[0] / model.layers
