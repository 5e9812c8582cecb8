"""The experts that steps use and miss, if a model routes by the stand-in recipe of docs/standins.md.

A router's rows are random unit vectors, so its logits are nearly independent and are drawn directly.
"""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from rimuru.blocks.moe import HashRouting
from rimuru.models.spec import ModelSpec
from rimuru.scheduler.policy.costs import SCORE_DECAY, LayerTraffic
from rimuru.scheduler.policy.routing_recipe import TOPIC_CORRELATION, router_biases

ACCEPTANCE = 0.8  # assumed: the chance that a head's draft is right, if those before it were
_WARM_STEPS, _COUNTED_STEPS = 80, 48
_LOGITS_PER_STEP = 1 << 14  # layers are added up to this many, so that few requests still give many samples


class SampledRouting:
    """Decode steps of so many requests. The cache keeps the best scores, so one sample serves every size."""

    def __init__(self, spec: ModelSpec, requests: int, permanent: int, drafts: int = 0) -> None:
        """`permanent` experts are on the device for good. Each request has `drafts` in every step."""
        self._spec, self._permanent = spec, permanent
        experts, random, rows = spec.num_experts, np.random.default_rng(0), requests * (1 + drafts)
        self._layers = max(_LOGITS_PER_STEP // (rows * experts), 1)
        # Each kind of router gets that many layers, whose experts weigh as its share of the model's layers.
        by_table = fmean(isinstance(block.routing, HashRouting) for block in spec.moe_blocks.values())
        kinds = [
            (1 - by_table, _by_topic(random, (requests, self._layers, experts), spec.top_k, drafts)),
            (by_table, _by_table(random, (rows, self._layers, experts), spec.top_k)),
        ]
        shares, routers = zip(*(kind for kind in kinds if kind[0]), strict=True)
        weights = np.repeat(shares, self._layers * experts)
        total = len(weights)
        # Permanent experts are chosen before any is used, so they are spread evenly from hot to cold.
        fixed = np.diff(np.floor(np.arange(total + 1) * permanent / spec.total_experts + 0.5)) > 0
        scores = np.where(fixed, np.inf, 1e-3 * random.random(total))
        # [step, n], each weighed: the n coldest experts, those of them in use, and their tokens.
        sums = np.zeros((3, _WARM_STEPS + _COUNTED_STEPS, total + 1), dtype=np.float32)
        self._coldest, self._used, self._tokens = sums
        for step in range(sums.shape[1]):
            counts, order = np.concatenate([next(router) for router in routers]), np.argsort(scores)
            weight, tokens = weights[order], counts[order]
            sums[:, step, 1:] = np.cumsum([weight, weight * (tokens > 0), weight * tokens], axis=1)
            scores = SCORE_DECAY * scores + counts

    def traffic(self, resident: int) -> LayerTraffic:
        """With so many of the model's experts on the device, the permanent ones among them."""
        spec, total = self._spec, self._layers * self._spec.num_experts
        absent, most = ((1 - count / spec.total_experts) * total for count in (resident, self._permanent))
        passing = (
            0.0  # slots that one layer's misses pass through, and that so keep nothing for the next step
        )
        missed = missed_tokens = 0.0
        for step, (counted, used, tokens) in enumerate(
            zip(self._coldest, self._used, self._tokens, strict=True)
        ):
            coldest = min(absent + passing, most)
            misses = _between(used, counted, coldest)
            passing = min(misses / len(spec.expert_layers), absent)
            if step >= _WARM_STEPS:
                missed += misses
                missed_tokens += _between(tokens, counted, coldest)
        samples = self._layers * _COUNTED_STEPS
        in_use = float(self._used[_WARM_STEPS:, -1].sum())
        return LayerTraffic(in_use / samples, missed / samples, missed_tokens / missed if missed else 1.0)


def _by_topic(
    random: np.random.Generator, shape: tuple[int, int, int], top_k: int, drafts: int
) -> Iterator[np.ndarray]:
    """Each step's tokens for every expert. `shape` is [requests, layers, experts].

    From the first wrong one, drafts are unrelated tokens. Each layer draws which are wrong, for more samples.
    """
    biases = router_biases(shape[-1]).astype(np.float32)

    def normal() -> np.ndarray:
        return random.standard_normal(shape, dtype=np.float32)

    def moved_on(topic: np.ndarray) -> np.ndarray:
        return TOPIC_CORRELATION * topic + math.sqrt(1 - TOPIC_CORRELATION**2) * normal()

    topic = normal()
    while True:
        topics = [topic := moved_on(topic)]
        for right in np.logical_and.accumulate(random.random((drafts, *shape[:2], 1)) < ACCEPTANCE):
            topic = np.where(right, moved_on(topic), topic)
            topics.append(np.where(right, topic, normal()))
        yield _chosen(np.concatenate([math.sqrt(0.5) * (each + normal()) + biases for each in topics]), top_k)


def _by_table(random: np.random.Generator, shape: tuple[int, int, int], top_k: int) -> Iterator[np.ndarray]:
    """Likewise for routers that look up a token's id, and so have neither topics nor popular experts."""
    while True:
        yield _chosen(random.random(shape, dtype=np.float32), top_k)


def _chosen(logits: np.ndarray, top_k: int) -> np.ndarray:
    """From [tokens, layers, experts], the tokens of each layer's experts in a row."""
    bar = np.partition(logits, -top_k, axis=-1)[..., -top_k, None]
    counts: np.ndarray = (logits >= bar).sum(axis=0)
    return counts.ravel()


def _between(values: np.ndarray, positions: np.ndarray, position: float) -> float:
    index = min(int(np.searchsorted(positions, np.float32(position), side="right")), len(values) - 1)
    around = slice(index - 1, index + 1)
    return float(np.interp(position, positions[around], values[around]))
