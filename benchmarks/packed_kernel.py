"""Times the experts' GEMMs on packed bfloat16 against plain, at Qwen3-30B-A3B's shapes with uniform routing.

python benchmarks/packed_kernel.py [TOKENS[:M,N,K,WARPS,STAGES]... ...]

Tiles after a count of tokens are timed beside the codec's own. Each timing is a CUDA graph that runs through
several layers, so that no weights are found in the L2 cache.
"""

import sys
from contextlib import nullcontext
from unittest import mock

import torch
from kernel_timing import DEVICE, capture, median_microseconds, random_routing

from rimuru.kernels.gpu import moe
from rimuru.kernels.gpu.tiles import Tile
from rimuru.kernels.matrices import Expert
from rimuru.kernels.operands import ExpertPages, Lane, Placement
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT, padded
from rimuru.quant.codecs.lossless import Bf12
from rimuru.quant.formats import ExpertFormats, PageLayout

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 2048, 768, 128, 8, 3
PLAIN = PageLayout(HIDDEN, WIDTH, "bfloat16")
PACKED = PageLayout(HIDDEN, WIDTH, "bfloat16", ExpertFormats(Bf12(), Bf12()))


def make_pools():
    """Copies of one expert with normal weights, which have about Granite's share of outliers."""
    pages = [
        torch.zeros(padded(layout.nbytes), dtype=torch.uint8, device=DEVICE) for layout in (PLAIN, PACKED)
    ]
    plain, packed = map(Expert.at, pages, (PLAIN, PACKED))
    for source, target in zip(plain[:2], packed[:2], strict=True):
        assert REFERENCES[Bf12.code].pack(target, source.values.normal_(0, 0.02))
    return [page.repeat(LAYERS * EXPERTS) for page in pages]


def timed_graph(pool, layout, x, routings, tile=None):
    """Also returns the last layer's outputs."""
    outputs, scratch, pages = x.new_empty(len(x) * TOP_K, HIDDEN), Scratch(DEVICE), ExpertPages(pool, layout)
    numbers = torch.arange(LAYERS * EXPERTS, dtype=torch.int32, device=DEVICE).view(LAYERS, EXPERTS)
    placements = [Placement(row * (padded(layout.nbytes) // PAGE_UNIT), row * 0) for row in numbers]

    def run():
        for routing, placement in zip(routings, placements, strict=True):
            moe.expert_mlp(x, routing, placement, (Lane.RESIDENT,), pages, outputs, scratch)

    with mock.patch.object(moe, "quantised_expert_tile", lambda *_: tile) if tile else nullcontext():
        return capture(run, repeats(len(x))), outputs, run  # `run` keeps the graph's operands alive


def repeats(tokens):
    return 4 if tokens == 1 else 1


def main():
    torch.manual_seed(0)
    plain_pool, packed_pool = make_pools()
    print("tokens        form     us a layer  of plain  difference")
    for case in sys.argv[1:] or ("1", "4", "16", "64", "256", "1024", "2048", "8192"):
        count, *others = case.split(":")
        tokens, tiles = int(count), [Tile(*map(int, each.split(","))) for each in others]
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
        routings = [random_routing(tokens, EXPERTS, TOP_K) for _ in range(LAYERS)]
        forms = [timed_graph(plain_pool, PLAIN, x, routings)]
        forms += [timed_graph(packed_pool, PACKED, x, routings, tile) for tile in (None, *tiles)]
        graphs, outputs, _ = zip(*forms, strict=True)
        times, plain = median_microseconds(graphs, 5), outputs[0].float()
        for name, time, output in zip(("plain", "packed", *others), times, outputs, strict=True):
            difference = (output.float() - plain).norm() / plain.norm()
            layer = time / LAYERS / repeats(tokens)
            print(f"{tokens:6} {name:>16} {layer:9.1f} {time / times[0]:9.2f} {difference:11.1e}", flush=True)


if __name__ == "__main__":
    main()
