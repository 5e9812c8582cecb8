"""Counts the experts' uses over a whole run, where scores forget them within a few dozen steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rimuru.experts.cache import ExpertCache
from rimuru.scheduler.policy.costs import SCORE_DECAY


class UseCounter:
    """A step ages the scores once and then adds its uses, so these can be read off from outside its graph."""

    def __init__(self, cache: ExpertCache) -> None:
        self._scores = cache.scores[: cache.layout.total]
        self._uses = torch.zeros_like(self._scores, dtype=torch.float64)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Goes round the queueing of one forward pass, and waits for nothing."""
        aged = self._scores * SCORE_DECAY
        yield
        self._uses += self._scores - aged

    def read(self) -> np.ndarray:
        """By expert. Waits for the queued steps."""
        return self._uses.cpu().numpy().copy()
