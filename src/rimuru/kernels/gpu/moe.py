"""The routed experts' MLPs through a page table, and the weighted sum of their outputs."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rimuru.config import DTYPE_BYTES
from rimuru.kernels.gpu.activations import activated
from rimuru.kernels.gpu.common import CPU_LANE, EXPERT_NS, block_size, blocks, clock_ns, page_pointer
from rimuru.kernels.gpu.held_experts import held_experts
from rimuru.kernels.gpu.overlap import await_earlier, overlapped, prefetch, take_turn, wait_then_admit
from rimuru.kernels.gpu.quantised import quantised_product, reading
from rimuru.kernels.gpu.residual import row_launch, store_residual
from rimuru.kernels.gpu.tiles import SHORT_KERNEL_REGISTERS, Tile, expert_tile, quantised_expert_tile
from rimuru.kernels.operands import ExpertPages, Lane, Mixture, Norm, Placement, Residual, Routing
from rimuru.kernels.scratch import Scratch
from rimuru.quant.formats import MatrixLayout, PageLayout


class Projection(NamedTuple):
    """Gate/up or down, as the kernel sees it. Starts count values of the activations' type within a page."""

    gated: bool  # whether each output takes two rows
    n: int  # outputs
    k: int  # inputs
    assignments_per_row: int  # of the input
    start: int
    bias_start: int  # 0 where there is none
    activation: str  # empty for down
    limit: float


@cache
def _projection(page: PageLayout, first: bool, top_k: int) -> Projection:
    size, matrix = DTYPE_BYTES[page.dtype], page.gate_up if first else page.down
    return Projection(
        gated=first and page.activation.gated,
        n=page.width if first else page.hidden,
        k=matrix.columns,
        assignments_per_row=top_k if first else 1,
        start=0 if first else page.down_at // size,
        bias_start=page.biased * (page.biases_at // size + (0 if first else page.gate_up.rows)),
        activation=page.activation.kind if first else "",
        limit=page.activation.limit,
    )


@triton.jit
def find_tile(count: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Tiles are numbered expert by expert. Returns a one-hot mask of the owner, the tile's first row within
    the owner's, and the rows from there on: none if the tile is beyond the last."""
    tiles = tl.cdiv(count, BLOCK_M)
    first_row = (tile - tl.cumsum(tiles, 0) + tiles) * BLOCK_M
    owner = (first_row >= 0) & (first_row < count)
    return owner, tl.sum(tl.where(owner, first_row, 0)), tl.sum(tl.where(owner, count - first_row, 0))


@triton.jit
def _plain_product(
    inputs: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    weight_row: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    depth = tl.arange(0, BLOCK_K)
    left = inputs[:, None] + depth[None, :]
    right = weights + weight_row[None, :] * K + depth[:, None]
    result = tl.zeros((inputs.shape[0], weight_row.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(left, mask=live[:, None], other=0.0), tl.load(right)
        else:
            a = tl.load(left, mask=live[:, None] & (depth[None, :] < K - start), other=0.0)
            b = tl.load(right, mask=depth[:, None] < K - start, other=0.0)
        result = tl.dot(a, b, result, input_precision="ieee")
        left += BLOCK_K
        right += BLOCK_K
    return result


@triton.jit
def multiply_tile(
    inputs: tl.tensor,
    page: tl.tensor,
    outputs: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    column_block: tl.tensor,
    PROJECTION: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    N: tl.constexpr = PROJECTION.n
    KIND: tl.constexpr = PROJECTION.activation
    live = tl.arange(0, BLOCK_M) < rows
    assignment = tl.load(members + tl.arange(0, BLOCK_M), mask=live, other=0).to(tl.int64)
    lane = tl.arange(0, BLOCK_N)
    if PROJECTION.gated:
        # Gate and up rows alternate, so that one product makes both and each pair ends in one thread.
        first_column = column_block * (BLOCK_N // 2)
        weight_row = (first_column + lane // 2) % N + lane % 2 * N
    else:
        first_column = column_block * BLOCK_N
        weight_row = (first_column + lane) % N
    inputs += assignment // PROJECTION.assignments_per_row * PROJECTION.k
    if WALK is None:
        result = _plain_product(inputs, live, page + PROJECTION.start, weight_row, PROJECTION.k, BLOCK_K)
    elif WALK.multiplies:
        result = READ(inputs, live, page + PROJECTION.start, weight_row, WALK)
    else:
        result = quantised_product(inputs, live, page + PROJECTION.start, weight_row, WALK, READ)
    if PROJECTION.bias_start:
        result += tl.load(page + PROJECTION.bias_start + weight_row).to(tl.float32)[None, :]
    if PROJECTION.gated:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        result = activated(gate, up, KIND, PROJECTION.limit)
    elif PROJECTION.activation != "":
        result = activated(result, result, KIND, PROJECTION.limit)
    column = first_column + tl.arange(0, result.shape[1])[None, :]
    tl.store(outputs + assignment[:, None] * N + column, result, mask=live[:, None] & (column < N))


@overlapped
@triton.jit(do_not_specialize=["lane_bits"], do_not_specialize_on_alignment=["pages", "lanes"])
def _expert_gemm(
    inputs: tl.tensor,
    pool: tl.tensor,
    outputs: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    pages: tl.tensor,
    lanes: tl.tensor,
    lane_bits: tl.tensor,
    MEMBER_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,
    PROJECTION: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Down is admitted only once the routing is complete, so it finds its tile while gate/up runs.
    IS_DOWN: tl.constexpr = PROJECTION.activation == ""
    if not IS_DOWN:
        if tl.program_id(0) == 0:
            prefetch(pages, EXPERTS)
        wait_then_admit()
    # The layer's whole table is loaded beside the counts, so the lookup adds no dependent load.
    expert = tl.arange(0, BLOCK_E)
    count = tl.load(counts + expert, mask=expert < EXPERTS, other=0, cache_modifier=".cg")
    lane = tl.load(lanes + expert, mask=expert < EXPERTS, other=0, cache_modifier=".cg")
    page = tl.load(pages + expert, mask=expert < EXPERTS, other=0, cache_modifier=".cg")
    count = tl.where((lane_bits >> lane) & 1 != 0, count, 0)
    owner, first_row, rows = find_tile(count, tl.program_id(0) // COLUMN_BLOCKS, BLOCK_M)
    if rows == 0:
        if IS_DOWN and tl.program_id(0) == 0:
            await_earlier()
        return
    weights = page_pointer(pool, tl.sum(tl.where(owner, page, 0)))
    members += tl.sum(tl.where(owner, expert, 0)) * MEMBER_STRIDE + first_row
    block = tl.program_id(0) % COLUMN_BLOCKS
    if IS_DOWN:
        await_earlier()
    multiply_tile(
        inputs, weights, outputs, members, rows, block, PROJECTION, WALK, READ, BLOCK_M, BLOCK_N, BLOCK_K
    )


@triton.jit(do_not_specialize=["lane_bits"], do_not_specialize_on_alignment=["pages", "lanes"])
def _reorder(
    inputs: tl.tensor,
    pool: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    pages: tl.tensor,
    lanes: tl.tensor,
    lane_bits: tl.tensor,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    ORDER_START: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gives an assignment its input in the order of its expert's columns."""
    assignment = tl.program_id(0).to(tl.int64)
    expert = tl.load(ids + assignment)
    if expert < 0 or (lane_bits >> tl.load(lanes + tl.maximum(expert, 0))) & 1 == 0:
        return
    column = tl.arange(0, BLOCK)
    order = (page_pointer(pool, tl.load(pages + expert)) + ORDER_START).to(tl.pointer_type(tl.int32))
    source = (
        inputs + assignment // ASSIGNMENTS_PER_ROW * K + tl.load(order + column, mask=column < K, other=0)
    )
    tl.store(outputs + assignment * K + column, tl.load(source), mask=column < K)


@overlapped
@triton.jit(do_not_specialize_on_alignment=["lanes"])
def _combine(
    outputs: tl.tensor,
    cpu_outputs: tl.tensor,
    shared: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    lanes: tl.tensor,
    hidden: tl.tensor,
    normed: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    counters: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if gain is not None:
        prefetch(gain, HIDDEN)
    take_turn()
    if tl.program_id(0) == 0:  # the one program without a token keeps the books
        expert, kind = tl.arange(0, BLOCK_E), tl.arange(0, 4)
        used = tl.load(counts + expert, mask=expert < EXPERTS, other=0) > 0
        on_lane = tl.load(lanes + expert, mask=expert < EXPERTS)[None, :] == kind[:, None]
        tl.atomic_add(
            counters + kind, tl.sum((on_lane & used[None, :]).to(tl.int32), 1).to(tl.int64), sem="relaxed"
        )
        tl.debug_barrier()
        tl.store(counts + expert, 0, mask=expert < EXPERTS)
        tl.atomic_add(counters + EXPERT_NS, clock_ns(), sem="relaxed")
        return

    token = (tl.program_id(0) - 1).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN
    live = tl.load(ids + token * TOP_K) >= 0
    if gain is not None:
        before = tl.load(hidden + token * HIDDEN + column, mask=inside, other=0.0).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):  # a fixed order, so the sum does not depend on the lanes
        assignment = token * TOP_K + choice
        entry = assignment * HIDDEN + column
        output = tl.load(outputs + entry, mask=inside, other=0.0)
        if cpu_outputs is not None:
            on_cpu = tl.load(lanes + tl.maximum(tl.load(ids + assignment), 0)) == CPU_LANE
            from_cpu = tl.load(cpu_outputs + entry, mask=inside & on_cpu, other=0.0, cache_modifier=".cv")
            output = tl.where(on_cpu, from_cpu, output)
        total += tl.load(weights + assignment) * output.to(tl.float32)
    total = tl.where(live, total, 0.0)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + column, mask=inside, other=0.0).to(tl.float32)
    if gain is None:
        tl.store(hidden + token * HIDDEN + column, scale * total, mask=inside)
    else:
        value = tl.where(inside, before + scale * total, 0.0)
        store_residual(value, hidden + token * HIDDEN, normed + token * HIDDEN, gain, eps, HIDDEN, BLOCK)


def _launch_options(tile: Tile, matrix: MatrixLayout) -> dict[str, int]:
    """The outliers of packed weights would take so many registers that a program of eight warps had a
    multiprocessor to itself. With two there, one multiplies while the other decodes."""
    return tile.options | {"maxnreg": 128} if matrix.format.lossless and tile.warps == 8 else tile.options


def expert_mlp(
    x: Tensor,
    routing: Routing,
    placement: Placement,
    lanes: tuple[Lane, ...],
    pages: ExpertPages,
    outputs: Tensor,
    scratch: Scratch,
) -> None:
    assignments, top_k, experts = routing.ids.numel(), routing.ids.shape[1], len(routing.counts)
    page, pool, lane_bits = pages.layout, pages.bytes.view(x.dtype), sum(1 << lane for lane in lanes)
    lookup = (routing.counts, routing.members, *placement, lane_bits)
    layout = (routing.members.stride(0), experts, block_size(experts))
    with scratch.scope():
        inner = scratch.take(x.dtype, assignments, page.width)
        for first, source, target in ((True, x, inner), (False, inner, outputs)):
            matrix, projection = page.gate_up if first else page.down, _projection(page, first, top_k)
            if matrix.format.quantised:
                tile = quantised_expert_tile(assignments / experts, x.dtype, matrix)
            else:
                tile = expert_tile(assignments / experts, x.dtype)
            if matrix.format.ordered:
                # Until down writes them, these experts' rows of `outputs` are free.
                ordered = outputs if first else scratch.take(x.dtype, *inner.shape)
                order_start = projection.start + matrix.offsets["order"] // x.itemsize
                _reorder[(assignments,)](
                    source, pool, ordered, routing.ids, *placement, lane_bits, projection.assignments_per_row,
                    order_start, projection.k, block_size(projection.k),
                )  # fmt: skip
                source, projection = ordered, projection._replace(assignments_per_row=1)
            if held_experts((source, pool, target), routing.ids, placement, lane_bits, matrix, projection):
                continue
            column_blocks = blocks(projection.n, tile.n // 2 if projection.gated else tile.n)
            most_tiles = min(assignments, experts + assignments // tile.m)
            _expert_gemm[(most_tiles * column_blocks,)](
                source, pool, target, *lookup, *layout, column_blocks, projection, *reading(matrix, tile),
                tile.m, tile.n, tile.k, **_launch_options(tile, matrix),
            )  # fmt: skip


def combine(
    mixture: Mixture,
    routing: Routing,
    placement: Placement,
    residual: Residual,
    norm: Norm | None,
    counters: Tensor,
) -> None:
    (tokens, top_k), experts = routing.ids.shape, len(routing.counts)
    _combine[(tokens + 1,)](
        *mixture, routing.ids, routing.weights, routing.counts, placement.lanes, *residual,
        *(norm or (None, 0.0)), counters, experts, top_k, block_size(experts),
        **row_launch(residual.hidden.shape[1]), maxnreg=SHORT_KERNEL_REGISTERS,
    )  # fmt: skip
