import random

import pytest
import torch

from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import CacheTables, Counters, CpuCosts, CpuWork, Lane, MissPlan, Placement
from tests.support.kernels import DEVICE, ON_GPU, REFERENCE, TRITON, ints

UNITS, FAR_HOME = 3, 1 << 33
STRONG_CPU, WEAK_CPU = CpuCosts(0.125, 0.375, 0.0625), CpuCosts(0.5, 6.0, 1.0)


class Cache:
    def __init__(self, kernels, layers, experts, slots):
        self.kernels, self.experts, self.total = kernels, experts, layers * experts
        occupants = [self.total] * slots + [self.total + 1] * 3
        random.Random(0).shuffle(occupants)
        self.tables = CacheTables(
            table=ints([-1] * (self.total + 2)),
            scores=torch.tensor([0.0] * self.total + [-1, torch.inf], device=DEVICE),
            homes=FAR_HOME + torch.arange(self.total, device=DEVICE) * UNITS,
            occupants=ints(occupants),
            victims=torch.zeros(len(occupants), dtype=torch.int64, device=DEVICE),
            victim_scores=torch.zeros(len(occupants), device=DEVICE),
            cursor=ints([0, slots]),
            page_units=UNITS,
            per_huge=4,
            tail_units=slots % 2,
            floor=experts,
        )
        self.counters = torch.zeros(Counters.SIZE, dtype=torch.int64, device=DEVICE)

    def begin_step(self):
        tables = self.tables
        tables.scores[: self.total] *= 0.75
        torch.sort(tables.scores[tables.occupants], stable=True, out=(tables.victim_scores, tables.victims))
        tables.cursor[0] = 0

    def plan(self, layer, counts, costs=None, refill_limit=0, pending=0, posting=None):
        """Returns the needed experts' lanes, the pages of those on the device, and both copy lists."""
        counts = ints(counts)
        self.tables.scores[layer * self.experts :][: self.experts] += counts
        self.counters[Counters.COPIES_PENDING] = pending
        blank = [ints([-9] * size) for size in (self.experts, self.experts, *[1 + 2 * self.experts] * 2)]
        plan = MissPlan(Placement(*blank[:2]), *(copies.long() for copies in blank[2:]))
        self.kernels.plan_misses(
            counts, layer, self.tables, costs, refill_limit, plan, self.counters, posting
        )
        pages, lanes = (values[counts > 0] for values in plan.placement)
        lists = [copies[1 : 1 + 2 * int(copies[0])].view(-1, 2).tolist() for copies in plan[1:]]
        return lanes.tolist(), pages[lanes != Lane.CPU].tolist(), *lists

    def state(self):
        tables = self.tables
        return [
            part.tolist()
            for part in (tables.table[: self.total], tables.occupants, tables.cursor, self.counters)
        ]


@pytest.mark.parametrize("costs", [None, STRONG_CPU, WEAK_CPU])
@pytest.mark.parametrize(("experts", "slots"), [(8, 8), (8, 25), (12, 30)])
def test_plans_agree_and_never_harm_a_needed_expert(experts, slots, costs):
    layers, rng = 4, random.Random(slots)
    triton, reference = (Cache(kernels, layers, experts, slots) for kernels in (TRITON, REFERENCE))
    contents = {}  # address -> home of the expert that was copied there
    for _ in range(6):
        triton.begin_step()
        reference.begin_step()
        triton.counters[Counters.CPU_SLOWDOWN] = reference.counters[Counters.CPU_SLOWDOWN] = rng.choice(
            [-512, 0, 1024]
        )
        density, refilling = rng.choice([0.2, 0.5, 1.0]), set()
        for layer in range(layers):
            counts = [rng.choice([1, 1, 2, 9]) * (rng.random() < density) for _ in range(experts)]
            arguments = (layer, counts, costs, 3 if costs else 0, rng.randrange(3) if costs else 0)
            lanes, pages, fetches, refills = result = triton.plan(*arguments)
            assert result == reference.plan(*arguments)
            assert triton.state() == reference.state()

            assert not refilling & {target for _, target in fetches + refills}
            refilling |= {target for _, target in refills}
            contents.update({target: source for source, target in fetches + refills})
            needed = [
                FAR_HOME + (layer * experts + expert) * UNITS for expert, count in enumerate(counts) if count
            ]
            on_device = [home for home, lane in zip(needed, lanes, strict=True) if lane != Lane.CPU]
            assert [contents[page] for page in pages] == on_device


@pytest.mark.parametrize(
    ("misses", "costs", "on_cpu"),
    [(1, STRONG_CPU, 1), (7, STRONG_CPU, 5), (4, WEAK_CPU, 0), (8, WEAK_CPU, 1), (8, None, 0)],
)
def test_the_split_lets_both_lanes_end_together(misses, costs, on_cpu):
    cache = Cache(TRITON, 1, 8, 8)
    cache.begin_step()
    lanes, *_ = cache.plan(0, [2] * (misses - on_cpu) + [1] * on_cpu + [0] * (8 - misses), costs)
    assert lanes == [Lane.FETCH] * (misses - on_cpu) + [Lane.CPU] * on_cpu


@pytest.mark.parametrize(
    "kernels", [pytest.param(TRITON, marks=pytest.mark.gpu), REFERENCE], ids=["triton", "plain"]
)
@pytest.mark.parametrize("experts", [6, 300])
def test_a_plan_posts_the_cpus_share_and_nothing_if_it_has_none(kernels, experts):
    shape = {"hidden": 60, "num_experts": experts, "top_k": 2, "max_tokens": 4, "dtype": torch.bfloat16}
    mailbox = Mailbox(torch.zeros(Mailbox.nbytes(**shape), dtype=torch.uint8, pin_memory=ON_GPU), **shape)
    work = CpuWork(torch.randn(3, 60, device=DEVICE).bfloat16(), ints([[0, 1], [0, 2], [0, 5]]), 7)
    cache, counts = Cache(kernels, 3, experts, experts), [3, 1, 1, 0, 0, 1] + [0] * (experts - 6)
    cache.begin_step()
    for layer, costs in ((0, WEAK_CPU), (0, STRONG_CPU), (2, STRONG_CPU)):  # all fetched, no miss, a split
        assert mailbox.request.tolist() == [0, 0, 0]
        lanes, *_ = cache.plan(layer, counts, costs, posting=(work, mailbox))
    assert lanes == [Lane.FETCH, Lane.CPU, Lane.CPU, Lane.CPU] and mailbox.request.tolist() == [1, 3, 7]
    homes = [FAR_HOME + (2 * experts + n) * UNITS if n in (1, 2, 5) else -1 for n in range(experts)]
    assert mailbox.addresses.tolist() == homes
    assert torch.equal(mailbox.x[:3], work.x.cpu()) and torch.equal(mailbox.ids[:3], work.ids.cpu())


def test_a_step_that_needs_every_expert_leaves_the_hot_ones():
    cache, hot = Cache(REFERENCE, 8, 8, 24), [50, 50, 0, 0, 0, 0, 0, 0]
    for counts in (hot, [1] * 8, [1] * 8):
        cache.begin_step()
        for layer in range(8):
            cache.plan(layer, counts)
    assert (cache.tables.table[:64].view(8, 8)[:, :2] >= 0).all()
