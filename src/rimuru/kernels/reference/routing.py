"""From a router's logits to each token's experts and their weights."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.operands import Counters, ExpertUses, Routing, SigmoidRule
from rimuru.kernels.reference.residual import token_ids


def route_softmax(
    logits: Tensor, renormalise: bool, routing: Routing, usage: ExpertUses, scales: Tensor | None = None
) -> None:
    """`scales`, float32 [E], multiply the weights at the end."""
    usage.counters[Counters.EXPERT_NS] -= time.perf_counter_ns()
    logits = logits.float()
    ids = _best(logits, routing.ids.shape[1])
    weights = logits.gather(1, ids).softmax(-1) if renormalise else logits.softmax(-1).gather(1, ids)
    _assign(ids, weights if scales is None else weights * scales[ids], routing, usage)


def route_sigmoid(logits: Tensor, rule: SigmoidRule, routing: Routing, usage: ExpertUses) -> None:
    usage.counters[Counters.EXPERT_NS] -= time.perf_counter_ns()
    scores = _scores(logits.float(), rule.scoring)
    ranks = (scores + (0 if rule.bias is None else rule.bias)).view(len(logits), rule.groups, -1)
    if rule.kept_groups < rule.groups:
        dropped = _best(ranks.topk(2).values.sum(-1), rule.groups)[:, rule.kept_groups :]
        ranks[torch.arange(len(logits))[:, None], dropped] = -torch.inf
    ids = _best(ranks.flatten(1), routing.ids.shape[1])
    weights = scores.gather(1, ids)
    if rule.renormalise:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    _assign(ids, weights * rule.scale, routing, usage)


def score_listed(logits: Tensor, ids: Tensor, sampled: Tensor, table: Tensor) -> None:
    """Turns float32 logits into the roots of their softplus, times how often the token's row of `table`
    [vocabulary, K] lists the expert.
    """
    listed = table[token_ids(ids, sampled)].long()
    logits.copy_(_scores(logits, "sqrtsoftplus") * F.one_hot(listed, logits.shape[1]).sum(1))


def _scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "none":
        return logits
    return logits.sigmoid() if scoring == "sigmoid" else F.softplus(logits).sqrt()


def _best(ranks: Tensor, count: int) -> Tensor:
    """Highest first, and the lower index on a tie."""
    return ranks.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _assign(ids: Tensor, weights: Tensor, routing: Routing, usage: ExpertUses) -> None:
    routing.ids.copy_(torch.where((usage.weights >= 0)[:, None], ids, -1))
    routing.weights.copy_(weights)
    experts, assignments = routing.ids.flatten().sort(stable=True)
    experts, assignments = experts[experts >= 0], assignments[experts >= 0]
    places = torch.arange(len(experts), device=experts.device) - torch.searchsorted(experts, experts)
    routing.members[experts, places] = assignments.int()
    routing.counts.add_(experts.bincount(minlength=len(routing.counts)))
    usage.scores.index_add_(0, experts, usage.weights[assignments // ids.shape[1]])
