"""The Mixture-of-Experts layer: routing, the experts' MLPs through a page table, and the weighted sum."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import CPU_LANE, EXPERT_NS, block_size, blocks, clock_ns, page_pointer
from rimuru.kernels.gpu.residual import row_launch, store_stream
from rimuru.kernels.gpu.tiles import expert_tile
from rimuru.kernels.operands import ExpertPages, Lane, Mixture, Norm, Placement, Residual, Routing
from rimuru.kernels.scratch import Scratch


@triton.jit(do_not_specialize_on_alignment=["use_weights", "scores"])
def _route(
    logits: tl.tensor,
    use_weights: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    scores: tl.tensor,
    tally: tl.tensor,
    RENORMALISE: tl.constexpr,
    MEMBER_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert, choice = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    logit = tl.load(logits + token * EXPERTS + expert, mask=expert < EXPERTS).to(tl.float32)
    use_weight = tl.broadcast_to(tl.load(use_weights + token), (BLOCK_K,))
    # Whatever the logits hold, NaN too, the ids must be distinct and in range: they index memory.
    logit = tl.where(expert < EXPERTS, tl.where(logit > -1e30, logit, -1e30), -float("inf"))
    left = logit
    chosen, chosen_logit = tl.zeros((BLOCK_K,), tl.int32), tl.full((BLOCK_K,), -float("inf"), tl.float32)
    for index in tl.static_range(TOP_K):
        best = tl.max(left)
        winner = tl.min(tl.where(left == best, expert, BLOCK_E))
        left = tl.where(expert == winner, -float("inf"), left)
        chosen = tl.where(choice == index, winner, chosen)
        chosen_logit = tl.where(choice == index, best, chosen_logit)

    assignment = token * TOP_K + choice
    live = (choice < TOP_K) & (use_weight >= 0)
    place = tl.atomic_add(counts + chosen, 1, mask=live, sem="relaxed")
    top = tl.max(logit)
    share = tl.exp(chosen_logit - top)
    total = tl.sum(share) if RENORMALISE else tl.sum(tl.exp(logit - top))
    tl.store(ids + assignment, tl.where(live, chosen, -1), mask=choice < TOP_K)
    tl.store(weights + assignment, share / total, mask=choice < TOP_K)
    tl.store(members + chosen * MEMBER_STRIDE + place, assignment, mask=live)
    tl.atomic_add(scores + chosen, use_weight, mask=live & (use_weight > 0), sem="relaxed")
    if token == 0:
        tl.atomic_add(tally + EXPERT_NS, -clock_ns(), sem="relaxed")


@triton.jit
def find_tile(count: tl.tensor, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Tiles are numbered expert by expert. Returns a one-hot mask of the owner, the tile's first row within
    the owner's, and the rows from there on: none if the tile is beyond the last."""
    tiles = tl.cdiv(count, BLOCK_M)
    first_row = (tile - tl.cumsum(tiles, 0) + tiles) * BLOCK_M
    owner = (first_row >= 0) & (first_row < count)
    return owner, tl.sum(tl.where(owner, first_row, 0)), tl.sum(tl.where(owner, count - first_row, 0))


@triton.jit
def multiply_tile(
    inputs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    column_block: tl.tensor,
    GATED: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of gate/up (GATED: tokens in) or of down (assignments in). `weights` is the expert's page."""
    live = tl.arange(0, BLOCK_M) < rows
    assignment = tl.load(members + tl.arange(0, BLOCK_M), mask=live, other=0).to(tl.int64)
    lane, depth = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    if GATED:
        # Gate and up rows alternate, so that one product makes both and each pair ends in one thread.
        first_column = column_block * (BLOCK_N // 2)
        weight_row = (first_column + lane // 2) % N + lane % 2 * N
        input_row = assignment // TOP_K
    else:
        first_column = column_block * BLOCK_N
        weight_row = (first_column + lane) % N
        weights += 2 * N * K
        input_row = assignment
    left = inputs + input_row[:, None] * K + depth[None, :]
    right = weights + weight_row[None, :] * K + depth[:, None]
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(left, mask=live[:, None], other=0.0), tl.load(right)
        else:
            a = tl.load(left, mask=live[:, None] & (depth[None, :] < K - start), other=0.0)
            b = tl.load(right, mask=depth[:, None] < K - start, other=0.0)
        result = tl.dot(a, b, result, input_precision="ieee")
        left += BLOCK_K
        right += BLOCK_K
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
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
    GATED: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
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
        inputs, weights, outputs, members, rows, block, GATED, TOP_K, N, K, BLOCK_M, BLOCK_N, BLOCK_K
    )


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
    tally: tl.tensor,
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
            tally + kind, tl.sum((on_lane & used[None, :]).to(tl.int32), 1).to(tl.int64), sem="relaxed"
        )
        tl.debug_barrier()
        tl.store(counts + expert, 0, mask=expert < EXPERTS)
        tl.atomic_add(tally + EXPERT_NS, clock_ns(), sem="relaxed")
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
    store_stream(value, hidden + token * HIDDEN, normed + token * HIDDEN, gain, eps, HIDDEN, BLOCK)


def route(
    logits: Tensor, use_weights: Tensor, renormalise: bool, routing: Routing, scores: Tensor, tally: Tensor
) -> None:
    (tokens, experts), top_k = logits.shape, routing.ids.shape[1]
    shape = (routing.members.stride(0), experts, top_k, block_size(experts), block_size(top_k))
    _route[(tokens,)](logits, use_weights, *routing, scores, tally, renormalise, *shape, num_warps=1)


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
    lookup = (routing.counts, routing.members, *placement, sum(1 << lane for lane in lanes))
    layout = (routing.members.stride(0), experts, block_size(experts))
    tile = expert_tile(assignments / experts, x.dtype)
    with scratch.scope():
        inner = scratch.take(x.dtype, assignments, pages.width)
        for gated, source, target in ((True, x, inner), (False, inner, outputs)):
            n, k = target.shape[1], source.shape[1]
            column_blocks = blocks(n, tile.n // 2 if gated else tile.n)
            most_tiles = min(assignments, experts + assignments // tile.m)
            _expert_gemm[(most_tiles * column_blocks,)](
                source, pages.values, target, *lookup, *layout, column_blocks, gated, top_k, n, k,
                tile.m, tile.n, tile.k, **tile.options,
            )  # fmt: skip


def combine(
    mixture: Mixture, routing: Routing, placement: Placement, stream: Residual, norm: Norm, tally: Tensor
) -> None:
    (tokens, top_k), experts = routing.ids.shape, len(routing.counts)
    _combine[(tokens + 1,)](
        *mixture, routing.ids, routing.weights, routing.counts, placement.lanes, *stream, *norm, tally,
        experts, top_k, block_size(experts), **row_launch(stream.hidden.shape[1]),
    )  # fmt: skip
