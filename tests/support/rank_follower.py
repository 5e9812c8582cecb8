"""A rank that follows one engine after another, so that tests pay for its start once.

It is as harsh as `harsh_engine`, and after each engine it tells rank 0 what it did.
"""

import itertools
import pickle
import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from rimuru.distributed.collectives import Collectives
from rimuru.engine import builder
from rimuru.engine.ranks import follower
from rimuru.engine.ranks.runners import FollowingRunner
from rimuru.engine.runner import loading
from rimuru.experts.lanes import cpu
from rimuru.kernels.backend import load_kernels
from rimuru.kernels.operands import Counters, CpuCosts
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.records import LANES
from tests.support.poison import PoisonedPool, poisoned


class Account(NamedTuple):
    uses: dict[str, int]  # of experts, by lane
    scores: list[float]  # which follow from the routing alone
    sampled: list[int]
    pool_bytes: int

    @classmethod
    def of(cls, runner):
        uses = dict(zip(LANES, runner._context.counters.tolist(), strict=False))
        cache = runner.cache
        return cls(uses, cache.scores.tolist(), runner._sampler.sampled[:1].tolist(), len(cache.pool.bytes))


@contextmanager
def uneven_splits(rank):
    """Each rank finds its CPU lane dearer than the one before it does."""
    costs = CpuCosts(0.1, 0.1 + rank, 0.05)
    with (
        mock.patch.object(builder, "measure_costs", lambda lane, context: [costs] * len(lane.costs)),
        mock.patch.object(cpu.Pace, "observe", lambda *counters: False),
    ):
        yield


# Each of these is a condition that a test may put a rank under.
def interpreted(rank):
    return mock.patch.object(builder, "_choose_kernels", lambda *_: load_kernels("gpu"))


def unlike(rank):
    """Every other rank's routers are far off, and always too low."""

    def make_identical(self, logits, make_identical=Collectives.make_identical):
        with mock.patch.object(self, "_alike", False):
            make_identical(self, logits.sub_(rank * torch.rand_like(logits)))

    return mock.patch.object(Collectives, "make_identical", make_identical)


def with_every_bias(rank):
    return mock.patch.object(loading, "_count_once", lambda bias, ranks: None)


def with_swapped_experts(rank):
    def fill(parts, cache, *others, fill=builder._fill_pool):
        fill(parts, cache, *others)
        if rank == 1:
            cache.table[[8, 9]] = cache.table[[9, 8]]

    return mock.patch.object(builder, "_fill_pool", fill)


def with_a_stalled_lane(rank):
    """In the third step, which also leaves NaN in every KV page."""
    steps = itertools.count()

    def forward(self, *arguments, forward=FollowingRunner._forward):
        forward(self, *arguments)
        if next(steps) == 2:
            self._context.counters[Counters.CPU_STALLED] = 1
            for page in self._kv_pages:
                self.cache.pool.bytes[page * PAGE_UNIT :][: self.cache.pool.geometry.kv_bytes] = 0xFF

    def launch(self, plan, launch=FollowingRunner.launch):
        self._kv_pages = [page for span in plan.spans for page in span.pages]
        return launch(self, plan)

    return mock.patch.multiple(FollowingRunner, _forward=forward, launch=launch)


@contextmanager
def under(conditions, rank):
    with ExitStack() as stack:
        for name in ("uneven_splits", *conditions):
            stack.enter_context(globals()[name](rank))
        yield


def _follow_each(ranks, *invited, follow=follower.follow):
    def follow_harshly(runner, follow=FollowingRunner.follow):
        with poisoned(runner):
            follow(runner)
        ranks.links.send(Account.of(runner)._asdict())

    while job := ranks.links.receive():
        source, configs, conditions = pickle.loads(bytes.fromhex(job))
        with (
            under(conditions, ranks.shard.rank),
            mock.patch.object(builder, "Pool", PoisonedPool),
            mock.patch.object(FollowingRunner, "follow", follow_harshly),
        ):
            follow(ranks, source, configs[ranks.shard.rank])


if __name__ == "__main__":
    follower.follow = _follow_each
    follower.run_as_child(*map(int, sys.argv[1:]))
