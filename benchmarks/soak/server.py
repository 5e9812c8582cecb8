"""`rimuru serve` with an engine that audits its pages, varies its drafts and counts them by drafter."""

import itertools
import os
import sys
from unittest import mock

import numpy as np

from rimuru.cli import main, serve
from rimuru.engine.factory import open_engine
from rimuru.speculative import MAX_DRAFTS, SpeculativeConfig

PLANTED = "RIMURU_SOAK_FAULT"  # the variable that names one of `FAULTS`
TALLY = "RIMURU_SOAK_TALLY"  # the one that names a file of `DRAFT_COUNTS`, as int64
DRAFT_COUNTS = ("head_accepted", "head_rejected", "lookup_accepted", "lookup_rejected")
_STEPS_PER_AUDIT = 50
# Left to itself, as under `None`, the engine would seldom find a tiny model's drafts worth their time.
_DRAFTS_IN_TURN = (2, None, 1, None, MAX_DRAFTS, None)


def _count_drafts(speculator):
    """The metrics do not tell the drafters apart."""
    head, lookup = np.memmap(os.environ[TALLY], np.int64).reshape(2, 2)
    learn = speculator.learn

    def counting(request, drafts, right):
        (head if drafts[0] < 0 else lookup)[:] += right, len(drafts) - right
        learn(request, drafts, right)

    speculator.learn = counting


def open_audited_engine(*arguments):
    from benchmarks.soak.faults import FAULTS
    from rimuru.engine import builder
    from rimuru.experts.lanes.pace import Pace
    from rimuru.kernels.operands import CpuCosts
    from rimuru.scheduler.policy.governor import Governor

    if fault := os.environ.get(PLANTED):
        FAULTS[fault]()
    # Tiny experts cost so little that, by their real costs, all would be fetched. Every lane must have some.
    mock.patch.object(Governor, "streams", lambda self, decoding, tokens, slots: tokens > 256).start()
    mock.patch.object(Pace, "observe", lambda *counters: False).start()
    with mock.patch.object(builder, "measure_costs", lambda *parts: [CpuCosts(0.1, 0.5, 0.05)]):
        engine = open_engine(*arguments)
    _count_drafts(engine.speculator)
    step, steps, drafts = engine.step, itertools.count(), itertools.cycle(_DRAFTS_IN_TURN)

    def audited_step(*callbacks):
        busy = step(*callbacks)
        if is_due := busy and next(steps) % _STEPS_PER_AUDIT == 0:
            engine.speculator.settings = SpeculativeConfig(num_speculative_tokens=next(drafts))
        if is_due or not busy:
            engine._scheduler.check()
        return busy

    engine.step = audited_step
    return engine


if __name__ == "__main__":
    serve.open_engine = open_audited_engine
    sys.exit(main.main())
