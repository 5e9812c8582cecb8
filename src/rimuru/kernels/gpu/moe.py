"""The routed experts' MLPs through a page table, and the weighted sum of their outputs."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rimuru.config import DTYPE_BYTES
from rimuru.kernels.gpu.common import CPU_LANE, EXPERT_NS, block_size, blocks, clock_ns, gelu, page_pointer
from rimuru.kernels.gpu.quantised import quantised_product, reading
from rimuru.kernels.gpu.residual import row_launch, store_residual
from rimuru.kernels.gpu.tiles import expert_tile, quantised_expert_tile
from rimuru.kernels.operands import ExpertPages, Lane, Mixture, Norm, Placement, Residual, Routing
from rimuru.kernels.scratch import Scratch
from rimuru.quant.formats import GATE_SLOPE, PageLayout

_GATE_SLOPE = tl.constexpr(GATE_SLOPE)


class Projection(NamedTuple):
    """Gate/up or down, as the kernel sees it. Starts count values of the activations' type within a page."""

    gated: bool
    n: int  # outputs
    k: int  # inputs
    assignments_per_row: int  # of the input
    start: int
    bias_start: int  # 0 where there is none
    activation: str
    limit: float


@cache
def _projection(page: PageLayout, gated: bool, top_k: int) -> Projection:
    size, matrix = DTYPE_BYTES[page.dtype], page.gate_up if gated else page.down
    return Projection(
        gated=gated,
        n=page.width if gated else page.hidden,
        k=matrix.columns,
        assignments_per_row=top_k if gated else 1,
        start=0 if gated else page.down_at // size,
        bias_start=page.biased * (page.biases_at // size + (0 if gated else 2 * page.width)),
        activation=page.activation.kind,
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
    else:
        result = quantised_product(inputs, live, page + PROJECTION.start, weight_row, WALK, READ)
    if PROJECTION.bias_start:
        result += tl.load(page + PROJECTION.bias_start + weight_row).to(tl.float32)[None, :]
    if PROJECTION.gated:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        if PROJECTION.activation == "gpt_oss":
            gate = tl.minimum(gate, PROJECTION.limit)
            up = tl.clamp(up, -PROJECTION.limit, PROJECTION.limit)
            result = gate * tl.sigmoid(_GATE_SLOPE * gate) * (up + 1)
        elif PROJECTION.activation == "gelu":
            result = gelu(gate) * up
        else:
            result = gate * tl.sigmoid(gate) * up
    column = first_column + tl.arange(0, result.shape[1])[None, :]
    tl.store(outputs + assignment[:, None] * N + column, result, mask=live[:, None] & (column < N))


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
    # The layer's whole table is loaded beside the counts, so the lookup adds no dependent load.
    expert = tl.arange(0, BLOCK_E)
    count = tl.load(counts + expert, mask=expert < EXPERTS, other=0)
    lane = tl.load(lanes + expert, mask=expert < EXPERTS, other=0)
    page = tl.load(pages + expert, mask=expert < EXPERTS, other=0)
    count = tl.where((lane_bits >> lane) & 1 != 0, count, 0)
    owner, first_row, rows = find_tile(count, tl.program_id(0) // COLUMN_BLOCKS, BLOCK_M)
    if rows == 0:
        return
    weights = page_pointer(pool, tl.sum(tl.where(owner, page, 0)))
    members += tl.sum(tl.where(owner, expert, 0)) * MEMBER_STRIDE + first_row
    block = tl.program_id(0) % COLUMN_BLOCKS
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
    value = tl.where(inside, before + scale * total, 0.0)
    store_residual(value, hidden + token * HIDDEN, normed + token * HIDDEN, gain, eps, HIDDEN, BLOCK)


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
        for gated, source, target in ((True, x, inner), (False, inner, outputs)):
            matrix, projection = page.gate_up if gated else page.down, _projection(page, gated, top_k)
            if matrix.format.quantised:
                tile = quantised_expert_tile(assignments / experts, x.dtype, matrix)
            else:
                tile = expert_tile(assignments / experts, x.dtype)
            if matrix.format.ordered:
                # Until down writes them, these experts' rows of `outputs` are free.
                ordered = outputs if gated else scratch.take(x.dtype, *inner.shape)
                order_start = projection.start + matrix.offsets["order"] // x.itemsize
                _reorder[(assignments,)](
                    source, pool, ordered, routing.ids, *placement, lane_bits, projection.assignments_per_row,
                    order_start, projection.k, block_size(projection.k),
                )  # fmt: skip
                source, projection = ordered, projection._replace(assignments_per_row=1)
            column_blocks = blocks(projection.n, tile.n // 2 if gated else tile.n)
            most_tiles = min(assignments, experts + assignments // tile.m)
            _expert_gemm[(most_tiles * column_blocks,)](
                source, pool, target, *lookup, *layout, column_blocks, projection, *reading(matrix, tile),
                tile.m, tile.n, tile.k, **tile.options,
            )  # fmt: skip


def combine(
    mixture: Mixture, routing: Routing, placement: Placement, residual: Residual, norm: Norm, counters: Tensor
) -> None:
    (tokens, top_k), experts = routing.ids.shape, len(routing.counts)
    _combine[(tokens + 1,)](
        *mixture, routing.ids, routing.weights, routing.counts, placement.lanes, *residual, *norm, counters,
        experts, top_k, block_size(experts), **row_launch(residual.hidden.shape[1]),
    )  # fmt: skip
