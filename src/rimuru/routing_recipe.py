"""How a stand-in routes (docs/benchmark.md), for its weights and for the planner's estimates."""

import math
from statistics import NormalDist

import numpy as np

TOPIC_CORRELATION = math.exp(-1 / 150)  # from one token to the next
_POPULAR_BIAS, _UNPOPULAR_BIAS = 0.52, 0.65


def router_biases(experts: int) -> np.ndarray:
    """One layer's, ascending."""
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / experts) for rank in range(experts)])
    return quantiles * np.where(quantiles > 0, _POPULAR_BIAS, _UNPOPULAR_BIAS)
