"""How fast the expert GEMMs read each page format, scales included.

Real models' shapes in bfloat16, with uniform routing. Each timing is a CUDA graph that runs through several
layers, so that no weights are found in the L2 cache, and the median is shown.

python benchmarks/quantised_kernel.py [--format Q4_K int4 ...] [--tokens 1 16] [--dense] [--tile M,N,K,W,S]
"""

import argparse
import itertools
from functools import partial
from unittest import mock

import torch
from kernel_timing import DEVICE, capture, median_microseconds, random_routing

from rimuru.kernels.gpu import moe, quantised
from rimuru.kernels.gpu.tiles import Tile, fitted
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.operands import ExpertPages, Lane, Placement
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import Activation, ExpertFormats, MatrixLayout, PageLayout

EXPERTS, LAYERS = 128, 8


def both(format):
    return ExpertFormats(format, format)


CASES = {  # the page, and the experts that a token takes
    "Qwen3-30B int8": (PageLayout(2048, 768, "bfloat16", both(Int8())), 8),
    "Qwen3-30B fp8": (PageLayout(2048, 768, "bfloat16", both(Fp8(128))), 8),
    "Qwen3-30B int4": (PageLayout(2048, 768, "bfloat16", both(Int4(128))), 8),
    "Qwen3.5-122B int4": (PageLayout(3072, 1024, "bfloat16", both(Int4(128))), 8),
    "gpt-oss mxfp4": (
        PageLayout(2880, 2880, "bfloat16", both(Fp4(32)), biased=True, activation=Activation("gpt_oss", 7.0)),
        4,
    ),
    **{
        f"Qwen3-30B {name}": (PageLayout(2048, 768, "bfloat16", both(format)), 8)
        for name, format in GGML_FORMATS.items()
    },
}
DENSE_SHAPES = (5120, 2048), (2048, 4096)  # Qwen3-30B's attention, in and out
DENSE_COPIES = 24


def random_pages(layout):
    """[page, byte]: copies of one expert with random codes."""
    page = torch.randint(256, (layout.nbytes + -layout.nbytes % PAGE_UNIT,), dtype=torch.uint8, device=DEVICE)
    expert = Expert.at(page, layout)
    for matrix in (expert.gate_up, expert.down):
        REFERENCES[matrix.layout.format.code].scale_random(matrix, -8)
    page[layout.biases_at :] = 0
    return page.repeat(LAYERS * EXPERTS, 1)


def measure(pages, layout, top_k, tokens):
    """Microseconds, bytes and operations a layer. A single token meets other experts in each of 8 rounds."""
    rounds = 8 if tokens == 1 else 1
    x = torch.randn(tokens, layout.hidden, dtype=torch.bfloat16, device=DEVICE)
    outputs, scratch = x.new_empty(tokens * top_k, layout.hidden), Scratch(DEVICE)
    addresses = torch.randperm(len(pages), device=DEVICE) * (pages.shape[1] // PAGE_UNIT)
    lanes = torch.full((EXPERTS,), Lane.RESIDENT, dtype=torch.int32, device=DEVICE)
    placements = [Placement(row, lanes) for row in addresses.int().view(LAYERS, EXPERTS)] * rounds
    routings, pool = [random_routing(tokens, EXPERTS, top_k) for _ in placements], ExpertPages(pages, layout)

    def run():
        for routing, placement in zip(routings, placements, strict=True):
            moe.expert_mlp(x, routing, placement, (Lane.RESIDENT,), pool, outputs, scratch)

    (total,) = median_microseconds([capture(run, 1)], 3 if tokens > 1024 else 15)
    read = sum(int((routing.counts > 0).sum()) for routing in routings) * layout.nbytes
    operations = len(routings) * tokens * top_k * 6 * layout.hidden * layout.width
    return total / len(routings), read / len(routings), operations / len(routings)


def measure_dense(format, tokens):
    """Likewise, for a layer's attention projections."""
    layouts, calls, scratch = (
        [MatrixLayout(format, *shape, "bfloat16") for shape in DENSE_SHAPES],
        [],
        Scratch(DEVICE),
    )
    for layout in layouts:
        matrix = Matrix(layout, torch.randint(256, (layout.nbytes,), dtype=torch.uint8, device=DEVICE))
        REFERENCES[format.code].scale_random(matrix, -8)
        x = torch.randn(tokens, layout.columns, dtype=torch.bfloat16, device=DEVICE)
        out = x.new_empty(tokens, layout.rows)
        calls += [(x, Matrix(layout, matrix.bytes.clone()), None, out, scratch) for _ in range(DENSE_COPIES)]

    def run():
        for call in calls:
            quantised.quantised_linear(*call)

    (total,) = median_microseconds([capture(run, 1)], 3 if tokens > 1024 else 15)
    weights = sum(rows * columns for rows, columns in DENSE_SHAPES)
    return total / DENSE_COPIES, sum(layout.nbytes for layout in layouts), 2 * tokens * weights


def with_tile(tile, timing):
    if tile is None:
        return timing()
    with (
        mock.patch.object(moe, "quantised_expert_tile", lambda *choice: fitted(tile, choice[-1])),
        mock.patch.object(quantised, "linear_tile", lambda *choice: fitted(tile, choice[-1])),
    ):
        return timing()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--format", nargs="+", choices=dict.fromkeys(name.split()[1] for name in CASES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 8192])
    parser.add_argument("--dense", action="store_true", help="time dense matrices instead of experts")
    parser.add_argument(
        "--tile",
        nargs="+",
        type=lambda text: Tile(*map(int, text.split(","))),
        default=[],
        help="tokens, rows, columns, warps, stages and any splits to try, after the kernels' own",
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{'':18} tokens         us   TB/s  T weights/s  TFLOP/s  tile")
    for name, (layout, top_k) in CASES.items():
        if args.format and name.split()[1] not in args.format:
            continue
        timing = (
            partial(measure_dense, layout.formats.down)
            if args.dense
            else partial(measure, random_pages(layout), layout, top_k)
        )
        for tokens, tile in itertools.product(args.tokens, [None, *args.tile]):
            time, read, operations = with_tile(tile, partial(timing, tokens))
            weights = read / layout.nbytes * 3 * layout.hidden * layout.width
            rates = f"{read / time / 1e6:6.2f} {weights / time / 1e6:12.2f} {operations / time / 1e6:8.0f}"
            print(f"{name:18} {tokens:6} {time:10.1f} {rates}  {','.join(map(str, tile or ()))}", flush=True)


if __name__ == "__main__":
    main()
