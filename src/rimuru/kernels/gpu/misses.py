"""Divides one layer's missing experts between the bus and the CPU, and finds pages for them.

One program does it all. `reference.misses` states the policy.
"""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import (
    COPIES_PENDING,
    CPU_LANE,
    CPU_PLANNED,
    CPU_SLOWDOWN,
    FETCH_LANE,
    ONE,
    RESIDENT_LANE,
    block_size,
)
from rimuru.kernels.gpu.mailbox import post, post_operands
from rimuru.kernels.gpu.overlap import overlapped, take_turn
from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import CacheTables, CpuCosts, CpuWork, MissPlan

_NO_CPU = CpuCosts(1e9, 0.0, 0.0)
_NO_POST = (None, 0, 0, None)


@triton.jit
def _order_misses(missing: tl.tensor, count: tl.tensor, score: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Expert, tokens and score of the misses: most tokens first, then highest score."""
    # Scores are never negative, so their bits sort as they do.
    key = (
        (count.to(tl.int64) << 48)
        | (score.to(tl.int32, bitcast=True).to(tl.int64) << 16)
        | tl.arange(0, BLOCK)
    )
    key = tl.sort(tl.where(missing, key, 0), descending=True)
    score = (key >> 16).to(tl.int32).to(tl.float32, bitcast=True)
    return (key & 0xFFFF).to(tl.int32), (key >> 48).to(tl.int32), score


@triton.jit
def _divide(
    tokens: tl.tensor,
    misses: tl.tensor,
    pending: tl.tensor,
    costs: tl.tuple,
    pace: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    latency, per_expert, per_token = costs
    n = tl.arange(0, BLOCK)
    each = tl.where(n < misses, tl.maximum(per_expert, per_token * tokens), 0.0)
    cpu_work = tl.where(n < misses, latency + tl.sum(each) - tl.cumsum(each, 0) + each, 0.0)
    bus_time = (n + tl.minimum(n, pending)).to(tl.float32)
    time = tl.where(n < misses, tl.maximum(bus_time, cpu_work * pace), float("inf"))
    best = tl.min(time)
    split = tl.where(
        misses + tl.minimum(misses, pending) <= best, misses, tl.max(tl.where(time == best, n, 0))
    )
    return split, tl.sum(tl.where(n == split, cpu_work, 0.0))


@triton.jit
def _place_among(selected: tl.tensor) -> tl.tensor:
    return tl.cumsum(selected.to(tl.int32), 0) - 1


@overlapped
@triton.jit(
    do_not_specialize=["first", "refill_limit", "posted_tokens", "page_class"],
    do_not_specialize_on_alignment=["pages", "lanes", "fetches", "refills"],
)
def _plan_misses(
    counts: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    homes: tl.tensor,
    occupants: tl.tensor,
    victims: tl.tensor,
    victim_scores: tl.tensor,
    cursor: tl.tensor,
    PAGE_UNITS: tl.constexpr,
    PER_HUGE: tl.constexpr,
    TAIL_UNITS: tl.constexpr,
    FLOOR: tl.constexpr,
    pages: tl.tensor,
    lanes: tl.tensor,
    fetches: tl.tensor,
    refills: tl.tensor,
    counters: tl.tensor,
    first: tl.tensor,
    refill_limit: tl.tensor,
    latency: tl.tensor,
    per_expert: tl.tensor,
    per_token: tl.tensor,
    letter: tl.tuple,
    posted_tokens: tl.tensor,
    page_class: tl.tensor,
    SIZES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    index = tl.arange(0, BLOCK)
    inside = index < EXPERTS
    count = tl.load(counts + index, mask=inside, other=0)
    page = tl.load(table + first + index, mask=inside, other=0)
    score = tl.load(scores + first + index, mask=inside, other=0.0)
    used_up, slots = tl.load(cursor), tl.load(cursor + 1)
    pace = 1 + tl.load(counters + CPU_SLOWDOWN).to(tl.float32) / ONE
    tl.store(pages + index, page, mask=inside)
    tl.store(lanes + index, RESIDENT_LANE, mask=inside)
    missing = (count > 0) & (page < 0)
    misses = tl.sum(missing.to(tl.int32))
    if misses == 0:
        tl.store(fetches, 0)
        tl.store(refills, 0)
        return

    # An atomic, so that every thread sees the same value while refills lower it.
    pending = tl.atomic_add(counters + COPIES_PENDING, 0, sem="relaxed").to(tl.int32)
    in_window = index < FLOOR
    victim = tl.load(victims + used_up + index, mask=in_window, other=0).to(tl.int32)
    occupant = tl.load(occupants + victim, mask=in_window, other=-1)
    in_layer = (occupant >= first) & (occupant < first + EXPERTS)
    usable = in_window & (tl.load(counts + occupant - first, mask=in_layer, other=0) == 0)
    victim_place = tl.where(usable, _place_among(usable), -1)

    # From here on, `index` numbers the ordered misses.
    expert, tokens, score = _order_misses(missing, count, score, BLOCK)
    home = tl.load(homes + first + expert)
    split, cpu_work = _divide(tokens, misses, pending, (latency, per_expert, per_token), pace, BLOCK)
    room = tl.where((split == 0) & (used_up + 2 * FLOOR <= slots), tl.maximum(refill_limit - pending, 0), 0)
    bar = tl.load(victim_scores + tl.minimum(used_up + 2 * tl.minimum(split + room, misses), slots - 1))
    worthy = (index < misses) & (score > bar)
    fetched = index < split
    refill_place = _place_among(worthy & ~fetched)
    refilled = worthy & ~fetched & (refill_place < room)
    kept = refilled | (fetched & worthy)
    keeps, refill_count = tl.sum(kept.to(tl.int32)), tl.sum(refilled.to(tl.int32))
    place = tl.where(kept, _place_among(kept), keeps + _place_among(fetched & ~kept))
    copied = fetched | refilled

    # The fetch list serves to bring the victims into order, before it gets its real contents.
    taken = usable & (victim_place < split + refill_count)
    tl.store(fetches + victim_place, victim, mask=taken)
    tl.store(table + occupant, -1, mask=taken)
    tl.debug_barrier()
    target = tl.load(fetches + place, mask=copied, other=0, volatile=True).to(tl.int32)
    tl.debug_barrier()
    address = target * PAGE_UNITS
    if TAIL_UNITS:
        address += target // PER_HUGE * TAIL_UNITS
    tl.store(occupants + target, first + expert, mask=copied)
    tl.store(table + first + expert, address, mask=copied)
    tl.store(pages + expert, address, mask=fetched)
    tl.store(lanes + expert, tl.where(fetched, FETCH_LANE, CPU_LANE), mask=index < misses)
    pair = tl.where(fetched, fetches + 2 * index, refills + 2 * refill_place)
    tl.store(pair + 1, home, mask=copied)
    tl.store(pair + 2, address, mask=copied)
    tl.store(fetches, split)
    tl.store(refills, refill_count)
    passed = tl.max(tl.where(usable & (victim_place < keeps), index + 1, 0))
    tl.store(cursor, tl.minimum(used_up + passed, slots - FLOOR))
    tl.atomic_add(counters + COPIES_PENDING, (split + refill_count).to(tl.int64), sem="relaxed")
    tl.atomic_add(counters + CPU_PLANNED, (cpu_work * ONE).to(tl.int64), sem="relaxed")
    if letter is not None:
        tl.debug_barrier()  # other threads wrote the lanes
        post(letter, posted_tokens, page_class, lanes, homes + first, counters, SIZES)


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
    experts = len(counts)
    block = max(block_size(experts), 2)
    _plan_misses[(1,)](
        counts, *cache, *plan.placement, plan.fetches, plan.refills, counters, layer * experts, refill_limit,
        *(costs or _NO_CPU), *(post_operands(*posting) if posting else _NO_POST), experts, block,
        num_warps=max(block // 128, 1),
    )  # fmt: skip
