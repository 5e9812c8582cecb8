"""From a router's logits to each token's experts and their weights. One program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import EXPERT_NS, block_size, clock_ns
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.gpu.segments import softplus
from rimuru.kernels.operands import ExpertUses, Routing, SigmoidRule


@triton.jit
def _rankable(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Whatever the logits hold, NaN too, the ids must be distinct and in range: they index memory."""
    return tl.where(inside, tl.where(values > -1e30, values, -1e30), -float("inf"))


@triton.jit
def _best(ranks: tl.tensor, TOP_K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The ids of the highest ranks, and those ranks."""
    expert, choice = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    # A warp finds the best of integers in one instruction. These are in the order of the ranks.
    bits = ranks.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFF_FFFF), bits)
    chosen, chosen_key = tl.zeros((BLOCK_K,), tl.int32), tl.zeros((BLOCK_K,), tl.int32)
    for index in tl.static_range(TOP_K):
        best = tl.max(keys)
        winner = tl.min(tl.where(keys == best, expert, BLOCK_E))
        keys = tl.where(expert == winner, -0x7FFF_FFFF, keys)
        chosen = tl.where(choice == index, winner, chosen)
        chosen_key = tl.where(choice == index, best, chosen_key)
    size = tl.abs(chosen_key).to(tl.float32, bitcast=True)
    return chosen, tl.where(choice < TOP_K, tl.where(chosen_key < 0, -size, size), -float("inf"))


@triton.jit
def _assign(
    chosen: tl.tensor,
    weight: tl.tensor,
    use_weight: tl.tensor,
    routing: tl.tuple,
    scores: tl.tensor,
    counters: tl.tensor,
    MEMBER_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    ids, weights, counts, members = routing
    token, choice = tl.program_id(0), tl.arange(0, chosen.shape[0])
    assignment = token * TOP_K + choice
    use_weight = tl.broadcast_to(use_weight, chosen.shape)
    live = (choice < TOP_K) & (use_weight >= 0)
    place = tl.atomic_add(counts + chosen, 1, mask=live, sem="relaxed")
    tl.store(ids + assignment, tl.where(live, chosen, -1), mask=choice < TOP_K)
    tl.store(weights + assignment, weight, mask=choice < TOP_K)
    tl.store(members + chosen * MEMBER_STRIDE + place, assignment, mask=live)
    tl.atomic_add(scores + chosen, use_weight, mask=live & (use_weight > 0), sem="relaxed")
    if token == 0:
        tl.atomic_add(counters + EXPERT_NS, -clock_ns(), sem="relaxed")


@overlapped
@triton.jit(do_not_specialize_on_alignment=["use_weights", "scores"])
def _route_softmax(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    use_weights: tl.tensor,
    scores: tl.tensor,
    counters: tl.tensor,
    scales: tl.tensor,
    RENORMALISE: tl.constexpr,
    MEMBER_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    take_turn()
    token, expert = tl.program_id(0), tl.arange(0, BLOCK_E)
    logit = tl.load(logits + token * EXPERTS + expert, mask=expert < EXPERTS).to(tl.float32)
    use_weight = tl.load(use_weights + token)
    logit = _rankable(logit, expert < EXPERTS)
    chosen, chosen_logit = _best(logit, TOP_K, BLOCK_E, BLOCK_K)
    top = tl.max(chosen_logit)
    share = tl.exp(chosen_logit - top)
    total = tl.sum(share) if RENORMALISE else tl.sum(tl.exp(logit - top))
    if scales is not None:
        share *= tl.load(scales + chosen)
    routing = ids, weights, counts, members
    _assign(chosen, share / total, use_weight, routing, scores, counters, MEMBER_STRIDE, TOP_K)


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(scores))
    return scores


@overlapped
@triton.jit
def _score_listed(
    logits: tl.tensor,
    ids: tl.tensor,
    sampled: tl.tensor,
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    take_turn()
    token, expert = tl.program_id(0), tl.arange(0, BLOCK_E)
    known = tl.load(ids + token).to(tl.int64)
    if known < 0:
        known = tl.load(sampled - known - 1)
    times = tl.zeros((BLOCK_E,), tl.float32)
    for choice in tl.static_range(TOP_K):
        times += (tl.load(table + known * TOP_K + choice).to(tl.int32) == expert).to(tl.float32)
    own = logits + token * EXPERTS + expert
    scores = _scores(tl.load(own, mask=expert < EXPERTS, other=0.0), "sqrtsoftplus")
    tl.store(own, scores * times, mask=expert < EXPERTS)


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, SIZE: tl.constexpr, KEPT: tl.constexpr, BLOCK_G: tl.constexpr
) -> tl.tensor:
    """Groups beyond the last rank at minus infinity, below every real one."""
    expert, group = tl.arange(0, ranks.shape[0])[None, :], tl.arange(0, BLOCK_G)
    member = expert // SIZE == group[:, None]
    own = tl.where(member, ranks[None, :], -float("inf"))
    first, place = tl.max(own, 1, return_indices=True)
    worth = first + tl.max(tl.where(expert == place[:, None], -float("inf"), own), 1)
    tied = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((worth[None, :] > worth[:, None]) | tied).to(tl.int32), 1)
    return tl.sum((member & (ahead < KEPT)[:, None]).to(tl.int32), 0) > 0


@overlapped
@triton.jit(do_not_specialize_on_alignment=["use_weights", "scores"])
def _route_sigmoid(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    use_weights: tl.tensor,
    scores: tl.tensor,
    counters: tl.tensor,
    bias: tl.tensor,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
    SCORING: tl.constexpr,
    BLOCK_G: tl.constexpr,
    MEMBER_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    take_turn()
    token, expert = tl.program_id(0), tl.arange(0, BLOCK_E)
    inside = expert < EXPERTS
    logits += token * EXPERTS
    use_weight = tl.load(use_weights + token)
    ranks = _scores(tl.load(logits + expert, mask=inside, other=0.0), SCORING)
    if bias is not None:
        ranks += tl.load(bias + expert, mask=inside, other=0.0)
    ranks = _rankable(ranks, inside)
    if KEPT_GROUPS < GROUPS:
        ranks = tl.where(
            _in_best_groups(ranks, EXPERTS // GROUPS, KEPT_GROUPS, BLOCK_G), ranks, -float("inf")
        )
    chosen, _ = _best(ranks, TOP_K, BLOCK_E, BLOCK_K)
    weight = tl.where(tl.arange(0, BLOCK_K) < TOP_K, _scores(tl.load(logits + chosen), SCORING), 0.0)
    if RENORMALISE:
        weight /= tl.sum(weight) + 1e-20
    routing = ids, weights, counts, members
    _assign(chosen, weight * SCALE, use_weight, routing, scores, counters, MEMBER_STRIDE, TOP_K)


def _shape(routing: Routing) -> tuple[int, ...]:
    experts, top_k = len(routing.counts), routing.ids.shape[1]
    return routing.members.stride(0), experts, top_k, block_size(experts), block_size(top_k)


def route_softmax(
    logits: Tensor, renormalise: bool, routing: Routing, usage: ExpertUses, scales: Tensor | None = None
) -> None:
    _route_softmax[(len(logits),)](
        logits, *routing, *usage, scales, renormalise, *_shape(routing), num_warps=1
    )


def route_sigmoid(logits: Tensor, rule: SigmoidRule, routing: Routing, usage: ExpertUses) -> None:
    _route_sigmoid[(len(logits),)](
        logits, *routing, *usage, *rule, block_size(rule.groups), *_shape(routing), num_warps=1
    )


def score_listed(logits: Tensor, ids: Tensor, sampled: Tensor, table: Tensor) -> None:
    tokens, experts = logits.shape
    _score_listed[(tokens,)](
        logits, ids, sampled, table, experts, table.shape[1], block_size(experts), num_warps=1
    )
