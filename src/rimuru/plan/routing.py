"""The experts that decoding uses and misses, if a model routes by the stand-in recipe of docs/benchmark.md.

A router's rows are random unit vectors, so its logits are nearly independent and are drawn directly.
"""

import math
from statistics import NormalDist

import numpy as np

from rimuru.models.spec import ModelSpec
from rimuru.scheduler.costs import Traffic

SCORE_DECAY = 0.5 ** (1 / 16)  # the expert cache's, each step
_SLOW_CORRELATION = math.exp(-1 / 150)
_HOT_BIAS, _COLD_BIAS = 0.52, 0.65
_WARM_STEPS, _COUNTED_STEPS = 80, 48
_LOGITS_PER_STEP = 1 << 14  # layers are added up to this many, so that few requests still give many samples


def decode_traffic(spec: ModelSpec, requests: int, resident: int, permanent: int) -> Traffic:
    """With `resident` experts on the device, of which `permanent` are there for good."""
    experts, top_k = spec.num_experts, spec.top_k
    random = np.random.default_rng(0)
    layers = max(_LOGITS_PER_STEP // (requests * experts), 1)
    shape = (requests, layers, experts)
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / experts) for rank in range(experts)])
    biases = (quantiles * np.where(quantiles > 0, _HOT_BIAS, _COLD_BIAS)).astype(np.float32)
    total = layers * experts
    # Permanent experts are chosen before any is used, so they are spread evenly from hot to cold.
    fixed = np.diff(np.floor(np.arange(total + 1) * permanent / spec.total_experts + 0.5)) > 0
    scores = np.where(fixed, np.inf, 1e-3 * random.random(total))
    absent, most_absent = ((1 - count / spec.total_experts) * total for count in (resident, permanent))
    passing = 0.0  # slots that one layer's misses pass through, and that so keep nothing for the next step
    slow = random.standard_normal(shape, dtype=np.float32)
    used = missed = missed_tokens = 0.0
    for step in range(_WARM_STEPS + _COUNTED_STEPS):
        drift, noise = random.standard_normal((2, *shape), dtype=np.float32)
        slow = _SLOW_CORRELATION * slow + math.sqrt(1 - _SLOW_CORRELATION**2) * drift
        logits = math.sqrt(0.5) * (slow + noise) + biases
        bar = np.partition(logits, -top_k, axis=-1)[..., -top_k, None]
        tokens = (logits >= bar).sum(axis=0).ravel()
        coldest_first = tokens[np.argsort(scores)]
        chance_absent = np.clip(min(absent + passing, most_absent) - np.arange(total), 0, 1)
        misses = float(chance_absent @ (coldest_first > 0))
        passing = min(misses / len(spec.expert_layers), absent)
        if step >= _WARM_STEPS:
            used += np.count_nonzero(tokens)
            missed += misses
            missed_tokens += float(chance_absent @ coldest_first)
        scores = SCORE_DECAY * scores + tokens
    samples = layers * _COUNTED_STEPS
    return Traffic(float(used) / samples, missed / samples, missed_tokens / missed if missed else 1.0)
