"""Divides one layer's missing experts between the bus and the CPU, and finds pages for them."""

import torch
from torch import Tensor

from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import FIXED_ONE, CacheTables, Counters, CpuCosts, CpuWork, Lane, MissPlan
from rimuru.kernels.reference.mailbox import post_to_cpu


def _divide(tokens: list[int], costs: CpuCosts | None, pace: float, pending: int) -> tuple[int, float]:
    """How many of the misses, in order, the bus serves for both lanes to end soonest; and the CPU's work."""
    if costs is None:
        return len(tokens), 0.0
    each = [max(costs.per_expert, costs.per_token * count) for count in tokens]
    cpu_work = [*(costs.latency + sum(each[n:]) for n in range(len(each))), 0.0]
    # Earlier refills that are still on the bus take half of it.
    split = min(range(len(tokens), -1, -1), key=lambda n: max(n + min(n, pending), cpu_work[n] * pace))
    return split, cpu_work[split]


def _write_list(copies: Tensor, pairs: list[tuple[int, int]]) -> None:
    copies[: 1 + 2 * len(pairs)] = torch.tensor(
        [len(pairs), *(address for pair in pairs for address in pair)]
    )


def plan_misses(
    counts: Tensor,
    layer: int,
    cache: CacheTables,
    costs: CpuCosts | None,
    refill_limit: int,
    plan: MissPlan,
    counters: Tensor,
    posting: tuple[CpuWork, Mailbox] | None = None,
) -> None:
    """Fills `plan` and updates `cache` as if its copies were done. Without `costs`, all misses are fetched.

    Victims come from the `floor` coldest slots not yet used up. An expert that outscores them uses its
    slot up for this step; any other leaves it for the next layer to take again. So a step that touches
    more experts than there are slots does not flush the cache.

    Refills use the bus only where the layer does not, and while fewer than `refill_limit` are pending.
    With `posting`, the same launch does `post_to_cpu`, one token after the other.
    """
    first = layer * len(counts)
    tokens = dict(enumerate(counts.tolist(), first))
    plan.placement.pages.copy_(cache.table[first : first + len(counts)])
    plan.placement.lanes.fill_(Lane.RESIDENT)
    plan.fetches[0] = plan.refills[0] = 0
    misses = [expert for expert, page in enumerate(plan.placement.pages.tolist(), first) if page < 0]
    misses = [expert for expert in misses if tokens[expert]]
    if not misses:
        return
    score = dict(zip(misses, cache.scores[misses].tolist(), strict=True))
    misses.sort(key=lambda expert: (tokens[expert], score[expert], expert), reverse=True)
    pending, pace = (
        int(counters[Counters.COPIES_PENDING]),
        1 + int(counters[Counters.CPU_SLOWDOWN]) / FIXED_ONE,
    )
    split, cpu_work = _divide([tokens[expert] for expert in misses], costs, pace, pending)
    fetched, on_cpu = misses[:split], misses[split:]

    cursor, slots = cache.cursor.tolist()
    window = cache.occupants[cache.victims[cursor : cursor + cache.floor]].tolist()
    usable = [rank for rank, occupant in enumerate(window, cursor) if not tokens.get(occupant)]
    # A refill's slot must be used up, since a later layer's copy into it could overtake the refill.
    room = max(refill_limit - pending, 0) if not fetched and cursor + 2 * cache.floor <= slots else 0
    # Using slots up pushes the next layer's victims as far again, so that is the score to beat.
    bar = float(cache.victim_scores[min(cursor + 2 * min(split + room, len(misses)), slots - 1)])
    refilled = [expert for expert in on_cpu if score[expert] > bar][:room]
    kept = [expert for expert in fetched if score[expert] > bar] + refilled
    if kept:
        cache.cursor[0] = min(usable[len(kept) - 1] + 1, slots - cache.floor)

    target = {}
    for expert, rank in zip(kept + [e for e in fetched if score[e] <= bar], usable, strict=False):
        page = int(cache.victims[rank])
        cache.table[int(cache.occupants[page])] = -1
        cache.occupants[page] = expert
        cache.table[expert] = target[expert] = cache.address(page)
    for expert in fetched:
        plan.placement.pages[expert - first] = target[expert]
        plan.placement.lanes[expert - first] = Lane.FETCH
    for expert in on_cpu:
        plan.placement.lanes[expert - first] = Lane.CPU
    _write_list(plan.fetches, [(int(cache.homes[expert]), target[expert]) for expert in fetched])
    _write_list(plan.refills, [(int(cache.homes[expert]), target[expert]) for expert in refilled])
    counters[Counters.COPIES_PENDING] += len(target)
    counters[Counters.CPU_PLANNED] += int(cpu_work * FIXED_ONE)
    if posting is not None:
        work, mailbox = posting
        post_to_cpu(work, plan.placement.lanes, cache.homes[first : first + len(counts)], mailbox, counters)
