"""What the page table costs: the expert GEMMs against the same tiles on contiguous weights.

Qwen3-30B-A3B's shapes in bfloat16, with uniform routing. Each timing is a CUDA graph that runs through
several layers, so that no weights are found in the L2 cache. Variants take turns, and the median is shown.
"""

from unittest import mock

import torch
import triton
import triton.language as tl
from kernel_timing import DEVICE, capture, median_microseconds, random_routing

from rimuru.kernels.gpu import moe
from rimuru.kernels.gpu.moe import find_tile, multiply_tile
from rimuru.kernels.gpu.overlap import await_earlier, overlapped, wait_then_admit
from rimuru.kernels.operands import ExpertPages, Lane, Placement
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.formats import PageLayout

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 2048, 768, 128, 8, 4
PAGE_VALUES = 3 * HIDDEN * WIDTH


@overlapped
@triton.jit(do_not_specialize=["lane_bits"])
def contiguous_gemm(
    inputs, stacked, outputs, counts, members, pages, lanes, lane_bits,
    MEMBER_STRIDE: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, COLUMN_BLOCKS: tl.constexpr,
    PROJECTION: tl.constexpr, WALK: tl.constexpr, READ: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Takes the real kernel's arguments, and never reads `pages` or `lanes`. It waits as that one does."""
    IS_DOWN: tl.constexpr = PROJECTION.activation == ""
    if not IS_DOWN:
        wait_then_admit()
    count = tl.load(counts + tl.arange(0, BLOCK_E), cache_modifier=".cg")
    owner, first_row, rows = find_tile(count, tl.program_id(0) // COLUMN_BLOCKS, BLOCK_M)
    if rows == 0:
        return
    if IS_DOWN:
        await_earlier()
    expert = tl.sum(tl.where(owner, tl.arange(0, BLOCK_E), 0))
    multiply_tile(
        inputs, stacked + expert.to(tl.int64) * (3 * PROJECTION.n * PROJECTION.k), outputs,
        members + expert * MEMBER_STRIDE + first_row, rows, tl.program_id(0) % COLUMN_BLOCKS,
        PROJECTION, WALK, READ, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip


def random_pool(pages):
    return torch.empty(pages, PAGE_VALUES, dtype=torch.bfloat16, device=DEVICE).normal_(0, 0.02)


def placed(pool, page_numbers, streamed=0):
    """Every layer's storage and placement. The first `streamed` experts are on the stream lane."""
    lanes = ((torch.arange(EXPERTS, device=DEVICE) < streamed) * Lane.STREAM).int()
    addresses = (page_numbers * (2 * PAGE_VALUES // PAGE_UNIT)).int().to(DEVICE)
    return [(pool, Placement(row, lanes)) for row in addresses]


def layers_runner(x, routings, layers):
    outputs, scratch = x.new_empty(len(x) * TOP_K, HIDDEN), Scratch(DEVICE)

    def run():
        for routing, (storage, placement) in zip(routings, layers, strict=True):
            pages = ExpertPages(storage, PageLayout(HIDDEN, WIDTH, "bfloat16"))
            moe.expert_mlp(x, routing, placement, (Lane.RESIDENT, Lane.STREAM), pages, outputs, scratch)
        return outputs

    return run


def main():
    torch.manual_seed(0)
    stacked = random_pool(LAYERS * EXPERTS).view(LAYERS, EXPERTS, -1)
    pool = random_pool(2 * LAYERS * EXPERTS + EXPERTS)
    scattered = torch.randperm(2 * LAYERS * EXPERTS)[: LAYERS * EXPERTS].view(LAYERS, EXPERTS)
    pool[scattered] = stacked
    buffered = scattered.clone()
    buffers = 2 * LAYERS * EXPERTS + torch.arange(EXPERTS).view(2, -1)
    buffered[:, : EXPERTS // 2] = buffers[torch.arange(LAYERS) % 2]
    paged, streamed = placed(pool, scattered), placed(pool, buffered, EXPERTS // 2)
    contiguous = [(weights, placement) for weights, (_, placement) in zip(stacked, paged, strict=True)]

    print("tokens  contiguous us   paged us  (difference)  half in buffers     TB/s  TFLOP/s")
    for tokens in (2, 16, 64, 256, 1024, 8192):
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
        routings, repeats = (
            [random_routing(tokens, EXPERTS, TOP_K) for _ in range(LAYERS)],
            8 if tokens == 2 else 1,
        )
        with mock.patch.object(moe, "_expert_gemm", contiguous_gemm):
            run = layers_runner(x, routings, contiguous)
            expected, graphs = run().clone(), [capture(run, repeats)]
        runs = [layers_runner(x, routings, layers) for layers in (paged, streamed)]
        assert torch.equal(runs[0](), expected), "the page table changed the result"
        graphs += [capture(each, repeats) for each in runs]
        plain, table, buffer = (time / LAYERS / repeats for time in median_microseconds(graphs, 30))
        used = sum(int((routing.counts > 0).sum()) for routing in routings) / LAYERS
        terabytes, teraflops = (count * 2 * PAGE_VALUES / table / 1e6 for count in (used, tokens * TOP_K))
        print(
            f"{tokens:6} {plain:14.1f} {table:10.1f}  {table / plain - 1:+12.2%} {buffer / table - 1:+16.2%} "
            f"{terabytes:8.2f} {teraflops:8.0f}"
        )


if __name__ == "__main__":
    main()
