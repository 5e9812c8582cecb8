"""The routed experts' products for one token, with rows that are held in registers."""

import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.activations import activated
from rimuru.kernels.gpu.common import blocks, page_pointer
from rimuru.kernels.gpu.held import held_product, holding
from rimuru.kernels.gpu.overlap import await_earlier, overlapped, prefetch, wait_then_admit
from rimuru.kernels.operands import Placement
from rimuru.quant.formats import MatrixLayout


@triton.jit
def _weight_rows(first: tl.tensor, own: tl.tensor, N: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    """Gate and up rows alternate."""
    return tl.minimum(first + own // HALVES, N - 1) + own % HALVES * N


@overlapped
@triton.jit(do_not_specialize=["lane_bits"], do_not_specialize_on_alignment=["pages", "lanes"])
def _held_expert(
    inputs: tl.tensor,
    pool: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    pages: tl.tensor,
    lanes: tl.tensor,
    lane_bits: tl.tensor,
    EXPERTS: tl.constexpr,
    PROJECTION: tl.constexpr,
    HOLD: tl.constexpr,
    WALK: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    N: tl.constexpr = PROJECTION.n
    KIND: tl.constexpr = PROJECTION.activation
    IS_DOWN: tl.constexpr = KIND == ""
    HALVES: tl.constexpr = 2 if PROJECTION.gated else 1
    first, assignment = tl.program_id(0) * (HOLD.rows // HALVES), tl.program_id(1)
    # Down is admitted only once the routing is complete, so it loads its weights while gate/up runs.
    if not IS_DOWN:
        if first + assignment == 0:
            prefetch(pages, EXPERTS)
        wait_then_admit()
    CACHE: tl.constexpr = ".cg" if IS_DOWN else ""
    expert = tl.load(ids + assignment, cache_modifier=CACHE)
    lane = tl.load(lanes + tl.maximum(expert, 0), cache_modifier=CACHE)
    page = page_pointer(pool, tl.load(pages + tl.maximum(expert, 0), cache_modifier=CACHE))
    if (expert < 0) | ((lane_bits >> lane) & 1 == 0):
        if IS_DOWN and first + assignment == 0:
            await_earlier()
        return
    if PROJECTION.bias_start:
        bias = tl.load(page + PROJECTION.bias_start + _weight_rows(first, tl.arange(0, HOLD.rows), N, HALVES))
    inputs += assignment // PROJECTION.assignments_per_row * PROJECTION.k
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    if WALK.multiplies:
        rows = _weight_rows(first, tl.arange(0, HOLD.rows), N, HALVES)
        result = READ(inputs, page + PROJECTION.start, rows, IS_DOWN, HOLD, WALK)
    else:
        rows = _weight_rows(first, tl.arange(0, HOLD.rows * HOLD.runs) // HOLD.runs, N, HALVES)
        result = held_product(inputs, page + PROJECTION.start, rows, IS_DOWN, False, HOLD, WALK, READ, DTYPE)
    if PROJECTION.bias_start:
        result += bias.to(tl.float32)
    if PROJECTION.gated:
        gate, up = tl.split(tl.reshape(result, (HOLD.rows // 2, 2)))
        result = activated(gate, up, KIND, PROJECTION.limit)
    elif not IS_DOWN:
        result = activated(result, result, KIND, PROJECTION.limit)
    column = first + tl.arange(0, HOLD.rows // HALVES)
    tl.store(outputs + assignment * N + column, result, mask=column < N)


def held_experts(
    operands: tuple[Tensor, Tensor, Tensor],
    ids: Tensor,
    placement: Placement,
    lane_bits: int,
    matrix: MatrixLayout,
    projection: tuple[object, ...],
) -> bool:
    """`operands` are inputs, pool and outputs. Returns False, having done nothing, where tiles are faster."""
    tokens, top_k = ids.shape
    if tokens != 1 or not (how := holding(matrix, top_k)):
        return False
    _held_expert[(blocks(matrix.rows, how[0].rows), top_k)](
        *operands, ids, *placement, lane_bits, len(placement.pages), projection, *how, num_warps=how[0].warps
    )
    return True
