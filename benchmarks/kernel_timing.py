"""What the benchmarks of GPU kernels share."""

import statistics

import torch

from rimuru.kernels.gpu.routing import route_softmax
from rimuru.kernels.operands import Counters, ExpertUses, Routing

DEVICE = torch.device("cuda")


def random_routing(tokens, experts, top_k):
    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32, device=DEVICE)

    routing = Routing(ints(tokens, top_k), ints(tokens, top_k).float(), ints(experts), ints(experts, 8192))
    logits, use_weights = torch.randn(tokens, experts, device=DEVICE), torch.ones(tokens, device=DEVICE)
    route_softmax(
        logits, True, routing, ExpertUses(use_weights, ints(experts).float(), ints(Counters.SIZE).long())
    )
    return routing


def capture(run, repeats):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            run()
    return graph


def median_microseconds(graphs, rounds):
    times = [[] for _ in graphs]
    for turn in range(rounds):
        for offset in range(len(graphs)):
            index = (turn + offset) % len(graphs)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graphs[index].replay()  # keeps the device busy while the timed replay is queued
            start.record()
            graphs[index].replay()
            end.record()
            end.synchronize()
            times[index].append(start.elapsed_time(end) * 1000)
    return [statistics.median(samples) for samples in times]
