"""How fast the expert GEMMs read each page format, scales included.

Real models' shapes in bfloat16, with uniform routing. Each timing is a CUDA graph that runs through several
layers, so that no weights are found in the L2 cache, and the median is shown.
"""

import torch
from kernel_timing import DEVICE, capture, median_microseconds, random_routing

from rimuru.kernels.gpu import moe
from rimuru.kernels.matrices import Expert
from rimuru.kernels.operands import ExpertPages, Lane, Placement
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import Activation, ExpertFormats, PageLayout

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
}


def random_pages(layout):
    """[page, byte]: copies of one expert with random codes."""
    page = torch.randint(256, (layout.nbytes + -layout.nbytes % PAGE_UNIT,), dtype=torch.uint8, device=DEVICE)
    expert = Expert.at(page, layout)
    for matrix in (expert.gate_up, expert.down):
        REFERENCES[matrix.layout.format.code].scale_random(matrix, -8)
    page[layout.biases_at :] = 0
    return page.repeat(LAYERS * EXPERTS, 1)


def measure(pages, layout, top_k, tokens):
    """Microseconds a layer, TB/s and TFLOP/s. A single token meets other experts in each of 8 rounds."""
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
    return total / len(routings), read / total / 1e6, operations / total / 1e6


def main():
    torch.manual_seed(0)
    print(f"{'':18} tokens         us   TB/s  TFLOP/s")
    for name, (layout, top_k) in CASES.items():
        pages = random_pages(layout)
        for tokens in (1, 16, 8192):
            print(
                "{:18} {:6} {:10.1f} {:6.2f} {:8.0f}".format(
                    name, tokens, *measure(pages, layout, top_k, tokens)
                )
            )


if __name__ == "__main__":
    main()
