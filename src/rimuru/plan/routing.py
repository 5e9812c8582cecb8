"""The experts that steps use and miss, if a model routes by the stand-in recipe of docs/standins.md.

A router's rows are random unit vectors, so its logits are nearly independent and are drawn directly.
"""

import math

import numpy as np

from rimuru.models.spec import ModelSpec
from rimuru.scheduler.policy.costs import SCORE_DECAY, LayerTraffic
from rimuru.scheduler.policy.routing_recipe import TOPIC_CORRELATION, router_biases

_WARM_STEPS, _COUNTED_STEPS = 80, 48
_LOGITS_PER_STEP = 1 << 14  # layers are added up to this many, so that few requests still give many samples


class SampledRouting:
    """Decode steps of so many requests. The cache keeps the best scores, so one sample serves every size."""

    def __init__(self, spec: ModelSpec, requests: int, permanent: int) -> None:
        """`permanent` experts are on the device for good."""
        self._spec, self._permanent = spec, permanent
        experts, top_k, random = spec.num_experts, spec.top_k, np.random.default_rng(0)
        self._layers = max(_LOGITS_PER_STEP // (requests * experts), 1)
        shape, total = (requests, self._layers, experts), self._layers * experts
        biases = router_biases(experts).astype(np.float32)
        # Permanent experts are chosen before any is used, so they are spread evenly from hot to cold.
        fixed = np.diff(np.floor(np.arange(total + 1) * permanent / spec.total_experts + 0.5)) > 0
        scores = np.where(fixed, np.inf, 1e-3 * random.random(total))
        slow = random.standard_normal(shape, dtype=np.float32)
        # [step, n]: the experts in use among the n coldest, and their tokens.
        self._used, self._tokens = np.zeros((2, _WARM_STEPS + _COUNTED_STEPS, total + 1), dtype=np.int32)
        for used, tokens in zip(self._used, self._tokens, strict=True):
            drift, noise = random.standard_normal((2, *shape), dtype=np.float32)
            slow = TOPIC_CORRELATION * slow + math.sqrt(1 - TOPIC_CORRELATION**2) * drift
            logits = math.sqrt(0.5) * (slow + noise) + biases
            bar = np.partition(logits, -top_k, axis=-1)[..., -top_k, None]
            counts = (logits >= bar).sum(axis=0).ravel()
            coldest_first = counts[np.argsort(scores)]
            used[1:], tokens[1:] = np.cumsum(coldest_first > 0), np.cumsum(coldest_first)
            scores = SCORE_DECAY * scores + counts

    def traffic(self, resident: int) -> LayerTraffic:
        """With so many of the model's experts on the device, the permanent ones among them."""
        spec, total = self._spec, self._layers * self._spec.num_experts
        absent, most = ((1 - count / spec.total_experts) * total for count in (resident, self._permanent))
        passing = (
            0.0  # slots that one layer's misses pass through, and that so keep nothing for the next step
        )
        missed = missed_tokens = 0.0
        for step, (used, tokens) in enumerate(zip(self._used, self._tokens, strict=True)):
            coldest = min(absent + passing, most)
            misses = _between(used, coldest)
            passing = min(misses / len(spec.expert_layers), absent)
            if step >= _WARM_STEPS:
                missed += misses
                missed_tokens += _between(tokens, coldest)
        samples = self._layers * _COUNTED_STEPS
        in_use = float(self._used[_WARM_STEPS:, -1].sum())
        return LayerTraffic(in_use / samples, missed / samples, missed_tokens / missed if missed else 1.0)


def _between(values: np.ndarray, position: float) -> float:
    index = min(int(position), len(values) - 2)
    low, high = values[index : index + 2].tolist()
    return float(low + (high - low) * (position - index))
