"""`rimuru serve` with an engine that audits its pages, and that can be given a fault for the soak to find."""

import itertools
import os
import sys
from unittest import mock

from rimuru.cli import main, serve
from rimuru.engine.factory import open_engine

PLANTED = "RIMURU_SOAK_FAULT"  # the variable that names one of `FAULTS`
_STEPS_PER_AUDIT = 50


def _swap_two_experts(engine):
    """Both are right until they have left the pool and come back."""
    homes = engine._runner.cache.homes
    homes[[8, 9]] = homes[[9, 8]]


def _lose_restored_conv_state(engine):
    rearrange = engine._runner.rearrange

    def forgetful(plan):
        plan.restores.pop("conv", None)
        rearrange(plan)

    engine._runner.rearrange = forgetful


def _after_each_abort(engine, action):
    abort = engine.abort

    def faulty(request_id):
        if engine._scheduler.busy:
            action()
        abort(request_id)

    engine.abort = faulty


def _leak_pages(engine):
    _after_each_abort(engine, lambda: engine._scheduler._allocator.allocate(conv=1))


def _leak_memory(engine):
    kept = []
    _after_each_abort(engine, lambda: kept.append(b"x" * (1 << 20)))


FAULTS = {
    "expert": _swap_two_experts,
    "state": _lose_restored_conv_state,
    "page": _leak_pages,
    "memory": _leak_memory,
}


def open_audited_engine(*arguments):
    from rimuru.engine import builder
    from rimuru.experts.lanes.pace import Pace
    from rimuru.kernels.operands import CpuCosts
    from rimuru.scheduler.policy.governor import Governor

    # Tiny experts cost so little that, by their real costs, all would be fetched. Every lane must have some.
    mock.patch.object(Governor, "streams", lambda self, decoding, tokens, slots: tokens > 256).start()
    mock.patch.object(Pace, "observe", lambda *counters: False).start()
    with mock.patch.object(builder, "measure_costs", lambda *parts: [CpuCosts(0.1, 0.5, 0.05)]):
        engine = open_engine(*arguments)
    step, steps = engine.step, itertools.count()

    def audited_step(*callbacks):
        busy = step(*callbacks)
        if not busy or next(steps) % _STEPS_PER_AUDIT == 0:
            engine._scheduler.check()
        return busy

    engine.step = audited_step
    if fault := os.environ.get(PLANTED):
        FAULTS[fault](engine)
    return engine


if __name__ == "__main__":
    serve.open_engine = open_audited_engine
    sys.exit(main.main())
