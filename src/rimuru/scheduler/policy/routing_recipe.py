"""How a stand-in routes (docs/standins.md): for its weights, and as a guess at any other model."""

import math
from statistics import NormalDist

import numpy as np

TOPIC_CORRELATION = math.exp(-1 / 150)  # from one token to the next
_POPULAR_BIAS, _UNPOPULAR_BIAS = 0.52, 0.65


def router_biases(experts: int) -> np.ndarray:
    """One layer's, ascending."""
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / experts) for rank in range(experts)])
    return quantiles * np.where(quantiles > 0, _POPULAR_BIAS, _UNPOPULAR_BIAS)


def expert_probabilities(experts: int, top_k: int) -> np.ndarray:
    """That a token chooses each of one layer's experts, ascending: its logit must pass a common bar."""
    biases, normal_cdf = router_biases(experts), np.vectorize(NormalDist().cdf)
    low, high = -10.0, 10.0
    for _ in range(24):
        bar = (low + high) / 2
        chances = normal_cdf(biases - bar)
        low, high = (bar, high) if chances.sum() > top_k else (low, bar)
    return chances
