"""CUDA graphs of decode steps, one for each padded batch size."""

import gc
from bisect import bisect_left
from collections.abc import Callable

import torch

from rimuru.engine.runner.inputs import Shape


def batch_sizes(largest: int) -> list[int]:
    """Padding rows use no experts, and cost next to nothing until the dense layers become compute-bound."""
    sizes, size = [], 1
    while size < largest:
        sizes.append(size)
        size = size * 2 if size < 256 else -(-size * 3 // 256) * 128
    return [*sizes, largest]


class DecodeGraphs:
    def __init__(self, forward: Callable[[Shape], None], sizes: list[int]) -> None:
        """`forward` queues a step of the given shape, and must have run before at each of `sizes`."""
        self._sizes = sizes
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        gc.collect()  # an old graph that is collected during a capture would spoil it
        memory = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
                forward(Shape.decode(size))
            self._graphs[size] = graph

    def padded(self, size: int) -> int:
        return self._sizes[bisect_left(self._sizes, size)]

    def replay(self, size: int) -> None:
        self._graphs[size].replay()
