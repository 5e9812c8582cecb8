"""Stands in for CUDA graphs on a CPU."""

from functools import partial

from rimuru.engine.runner.graphs import DecodeGraphs, batch_sizes
from rimuru.engine.runner.inputs import Shape


class PaddedPasses(DecodeGraphs):
    """As in a graph, a pass is told nothing but its padded size."""

    def __init__(self, forward, sizes):
        self._forward, self.sizes = forward, sizes

    def replay(self, size):
        self._forward(Shape.decode(size))


def pad_passes(engine):
    runner, scheduler = engine._runner, engine._scheduler
    sizes = batch_sizes(scheduler.max_running, scheduler._limits.max_num_batched_tokens)
    for lanes in runner._lanes_in_graphs(may_be_complete=True):
        runner._captured[lanes] = {}
        runner._graphs[lanes] = PaddedPasses(partial(runner._capture_forward, lanes), sizes)
