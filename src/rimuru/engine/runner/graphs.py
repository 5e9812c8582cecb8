"""CUDA graphs of decode steps, one for each padded number of rows."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

import torch

from rimuru.engine.runner.inputs import MAX_GRAPH_PROMPT_TOKENS, Shape
from rimuru.scheduler.plan import MAX_DECODE_TOKENS


def batch_sizes(requests: int, max_rows: int) -> list[int]:
    """For up to so many `requests`. Only steps of several tokens a request need more rows, so those double.

    Padding rows use no experts, and cost next to nothing until the dense layers become compute-bound.
    """
    sizes, size, largest = [], 1, min(requests, max_rows)
    while size < largest:
        sizes.append(size)
        size = size * 2 if size < 256 else -(-size * 3 // 256) * 128
    most = min(max(largest * MAX_DECODE_TOKENS, MAX_GRAPH_PROMPT_TOKENS), max_rows)
    return sizes + sorted({min(largest << shift, most) for shift in range(most.bit_length() + 1)})


@cache
def _capture_stream(card: int) -> torch.cuda.Stream:
    """Torch's default is one for the process, which stays on whichever card captured first."""
    return torch.cuda.Stream(card)


class DecodeGraphs:
    def __init__(self, forward: Callable[[Shape], None], sizes: list[int]) -> None:
        """`forward` queues a step of the given shape, and must have run before at each of `sizes`."""
        self.sizes = sizes
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        gc.collect()  # an old graph that is collected during a capture would spoil it
        memory, stream = torch.cuda.graph_pool_handle(), _capture_stream(torch.cuda.current_device())
        for size in reversed(sizes):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                forward(Shape.decode(size))
            self._graphs[size] = graph

    def padded(self, size: int) -> int:
        return self.sizes[bisect_left(self.sizes, size)]

    def replay(self, size: int) -> None:
        self._graphs[size].replay()
