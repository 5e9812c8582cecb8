"""How many experts a step will use and miss, from how likely a token is to choose each."""

import math

import numpy as np

from rimuru.memory.shares import ExpertCounts
from rimuru.scheduler.policy.costs import LayerTraffic
from rimuru.scheduler.policy.routing_recipe import expert_probabilities

# Neighbouring tokens route alike, so a prompt token touches as many experts as this share of a request.
REQUESTS_PER_PROMPT_TOKEN = 0.3
_PRIOR_TOKENS = 2000  # fewer than this leave most cold experts unseen, so the recipe's curve weighs as much
_KEPT_OF_OLDER_SCORES = 0.9


class Popularity:
    """Requests are taken to choose independently, and the cache to hold the likeliest experts."""

    def __init__(self, experts: ExpertCounts, layers: int, top_k: int) -> None:
        self._layers, self._uses_per_token = max(layers, 1), max(layers * top_k, 1)
        self._offloadable = experts.offloadable
        curve = expert_probabilities(experts.total // layers, top_k) if layers else np.zeros(0)
        # The offloadable experts from cold to hot, then the permanent ones likewise.
        self._prior = np.concatenate(
            [curve[np.arange(n) * len(curve) // max(n, 1)] for n in (experts.offloadable, experts.permanent)]
        )
        self._uses = np.zeros(experts.total)
        self._adopt(self._prior)

    def learn(self, scores: np.ndarray) -> None:
        """Takes the cache's scores: those of the offloadable experts, then the rest, in a constant order."""
        self._uses = _KEPT_OF_OLDER_SCORES * self._uses + scores
        ranked = np.concatenate([np.sort(part) for part in np.split(self._uses, [self._offloadable])])
        tokens = ranked.sum() / self._uses_per_token
        self._adopt((ranked + _PRIOR_TOKENS * self._prior) / (tokens + _PRIOR_TOKENS))

    def traffic(self, decoding: float, prompt_tokens: int, slots: float) -> LayerTraffic:
        requests = max(decoding + REQUESTS_PER_PROMPT_TOKEN * prompt_tokens, 1)
        used = -np.expm1(requests * self._log_unchosen)
        absent = max(self._offloadable - max(round(slots), 0), 0)
        missed = float(used[:absent].sum())
        tokens = (decoding + prompt_tokens) * float(self._chances[:absent].sum())
        each = max(tokens / missed, 1.0) if missed else 1.0
        return LayerTraffic(float(used.sum()) / self._layers, missed / self._layers, each)

    def _adopt(self, chances: np.ndarray) -> None:
        self._chances = chances.clip(0, math.nextafter(1, 0))
        self._log_unchosen = np.log1p(-self._chances)
