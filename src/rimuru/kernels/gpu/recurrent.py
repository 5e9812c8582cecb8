"""The recurrence of a Gated DeltaNet, KDA or Mamba2 layer, token by token, and the gated norm after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu import chunked, chunked_kda
from rimuru.kernels.gpu.common import block_size, blocks, page_pointer, silu
from rimuru.kernels.gpu.overlap import admit_next, await_earlier, overlapped, prefetch, take_turn
from rimuru.kernels.gpu.segments import read_pages, read_segment, softplus, writes_state
from rimuru.kernels.recurrent_operands import Heads, Recurrence, Round, StateLayer
from rimuru.kernels.scratch import Scratch

_SEQUENTIAL_TOKENS = 256  # up to here, walking through a round is quicker than launching the chunked form
_STATE_ROWS, _STATE_WARPS = 8, 1  # of a program
_NORM_VALUES = 1024  # that a program takes, unless one norm spans more


@overlapped
@triton.jit(do_not_specialize=["page_index"])
def _recur(
    steps: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    page_index: tl.tensor,
    decay_log: tl.tensor,
    step_bias: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DELTA: tl.constexpr,
    STRENGTHS: tl.constexpr,
    DECAY_FLOOR: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    admit_next()
    # A program keeps some rows of one head's state in registers. Rows do not depend on one another.
    PARTS: tl.constexpr = (VALUE_SIZE + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    segment, head, part = program // (HEADS * PARTS), program // PARTS % HEADS, program % PARTS
    own_rows = (head * VALUE_SIZE + part * BLOCK_V) * KEY_SIZE
    page = read_pages(segments + segment * ENTRY, page_index)
    prefetch(page_pointer(pool, page) + own_rows, tl.minimum(BLOCK_V, VALUE_SIZE - part * BLOCK_V) * KEY_SIZE)
    await_earlier()
    row, start, count, resumed, page = read_segment(segments + segment * ENTRY, page_index)
    k = tl.arange(0, BLOCK_K)[None, :]
    v = part * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = (k < KEY_SIZE) & (v < VALUE_SIZE)[:, None] & (count > 0)
    cells = page_pointer(pool, page) + (head * VALUE_SIZE + v[:, None]) * KEY_SIZE + k
    memory = tl.load(cells, mask=inside & resumed, other=0.0)
    rate = tl.exp(tl.load(decay_log + head))
    if DECAY_FLOOR is None:
        bias = tl.load(step_bias + head)
    else:
        bias = tl.load(step_bias + head * KEY_SIZE + k, mask=k < KEY_SIZE, other=0.0)

    for token in range(count):
        at_key = ((start + token) * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + k
        at_value = ((start + token) * HEADS + head) * VALUE_SIZE + v
        gates = steps + (row + token) * STRIDE
        query = tl.load(queries + at_key, mask=k < KEY_SIZE, other=0.0).to(tl.float32)
        key = tl.load(keys + at_key, mask=k < KEY_SIZE, other=0.0).to(tl.float32)
        value = tl.load(values + at_value, mask=v < VALUE_SIZE, other=0.0).to(tl.float32)
        if DECAY_FLOOR is None:
            step = softplus(tl.load(gates + head).to(tl.float32) + bias)
            memory *= tl.exp(-rate * step)
        else:
            step = tl.load(gates + head * KEY_SIZE + k, mask=k < KEY_SIZE, other=0.0).to(tl.float32) + bias
            memory *= tl.exp(DECAY_FLOOR * tl.sigmoid(rate * step))
        if DELTA:
            strength = tl.sigmoid(tl.load(gates + STRENGTHS + head).to(tl.float32))
            written = strength * (value - tl.sum(memory * key, 1))
        else:
            written = step * value
        memory += written[:, None] * key
        tl.store(out + at_value, tl.sum(memory * query, 1) * scale, mask=v < VALUE_SIZE)
    tl.store(cells, memory, mask=inside & writes_state(segments + segment * ENTRY))


@overlapped
@triton.jit
def _gate_and_norm(
    gates: tl.tensor,
    recalled: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    skip: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    DELTA: tl.constexpr,
    SIGMOID: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GAINS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    row = token
    if rows is not None:
        row = tl.load(rows + token).to(tl.int64)
    in_span = tl.arange(0, BLOCK)[None, :]
    column = (tl.program_id(1) * BLOCK_SPANS + tl.arange(0, BLOCK_SPANS))[:, None] * SPAN + in_span
    inside = (in_span < SPAN) & (column < WIDTH)
    result = tl.load(recalled + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gates + row * STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    gate = tl.sigmoid(gate) if SIGMOID else silu(gate)
    weight = tl.load(gain + (in_span if GAINS == SPAN else column % GAINS), mask=in_span < SPAN)
    if skip is not None:
        value = tl.load(values + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
        result += tl.load(skip + column // VALUE_SIZE, mask=inside, other=0.0) * value
    if DELTA:  # which gates after the norm, and Mamba2 before
        weight *= gate
    else:
        result *= gate
    square = tl.sum(result * result, 1)[:, None] / SPAN + eps
    if squares is not None:  # then one span is the whole row
        span = tl.arange(0, BLOCK_SPANS)[:, None]
        tl.store(squares + row + span, square, mask=span == 0)
    result *= tl.rsqrt(square)
    tl.store(out + row * WIDTH + column, result * weight, mask=inside)


def recur(
    projected: Tensor,
    heads: Heads,
    round_: Round,
    layer: Recurrence,
    state: StateLayer,
    out: Tensor,
    scratch: Scratch,
) -> None:
    steps, segments = projected[:, layer.step_column :], round_.segments
    if round_.packing is not None and round_.tokens > _SEQUENTIAL_TOKENS and chunked.serves(layer, out.dtype):
        with scratch.scope():
            form = chunked if layer.decay_floor is None else chunked_kda
            form.recur(steps, heads, segments, round_.packing, layer, state, out, scratch)
        return
    _recur[(len(segments) * layer.value_heads * blocks(layer.value_size, _STATE_ROWS),)](
        steps, *heads, out, segments, state.pool.view(torch.float32), state.ssm_index,
        layer.decay_log, layer.step_bias, layer.query_scale, steps.stride(0), segments.stride(0),
        layer.key_heads, layer.value_heads, layer.key_size, layer.value_size, layer.delta,
        layer.strength_column - layer.step_column, layer.decay_floor, block_size(layer.key_size), _STATE_ROWS,
        num_warps=_STATE_WARPS,
    )  # fmt: skip


def gate_and_norm(
    projected: Tensor,
    recalled: Tensor,
    value: Tensor,
    round_: Round,
    layer: Recurrence,
    out: Tensor,
    squares: Tensor | None = None,
) -> None:
    width, gains = out.shape[1], len(layer.norm.weight)
    span = gains // layer.norm_groups
    block = block_size(span)
    spans = max(_NORM_VALUES // block, 1)
    _gate_and_norm[(round_.tokens, blocks(width, spans * span))](
        projected[:, layer.gate_column :], recalled, value, round_.packing and round_.packing.rows, out,
        squares, layer.skip, *layer.norm, layer.delta, layer.sigmoid_gate, projected.stride(0), width,
        layer.value_size, gains, span, spans, block, num_warps=min(spans * block // 256, 16),
    )  # fmt: skip
