"""KDA over long segments, a chunk at a time, on fla-core's kernels. See `chunked`."""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.chunked import carry_states, launch, value_blocks
from rimuru.kernels.gpu.segments import CHUNK, find_chunk, read_segment
from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Heads, Packing, Recurrence, StateLayer
from rimuru.kernels.scratch import Scratch

_GATE_COLUMNS = 64  # of a program
_BLOCK_TOKENS = 16  # of the blocks on a chunk's diagonal
# fla splits the decay within a block into two factors around this much a token. With decays down to -5, both
# then stay within float32.
_MIDDLE_DECAY = 2.0


@triton.jit
def _channel_gates(
    steps: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    decay_log: tl.tensor,
    step_bias: tl.tensor,
    faded: tl.tensor,
    strengths: tl.tensor,
    floor: tl.tensor,
    STRIDE: tl.constexpr,
    STRENGTHS: tl.constexpr,
    ENTRY: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`faded` is the logarithm of the decay since the chunk began. It and `floor` are in base 2."""
    segment, first = find_chunk(segments, chunks, ENTRY)
    row, start, count, _, _ = read_segment(segment, 0)
    token, head = first + tl.arange(0, CHUNK)[:, None], tl.program_id(1) * BLOCK // SIZE
    column, live = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], token < count
    gates = steps + (row + token) * STRIDE
    step = tl.load(gates + column, mask=live, other=0.0).to(tl.float32) + tl.load(step_bias + column)
    decay = floor * tl.sigmoid(tl.exp(tl.load(decay_log + head)) * step)
    tl.store(faded + (start + token) * (HEADS * SIZE) + column, tl.cumsum(decay, 0), mask=live)
    if tl.program_id(1) * BLOCK % SIZE == 0:
        strength = tl.sigmoid(tl.load(gates + STRENGTHS + head, mask=live).to(tl.float32))
        tl.store(strengths + (start + token) * HEADS + head, strength, mask=live)


def recur(
    steps: Tensor,
    heads: Heads,
    segments: Tensor,
    packing: Packing,
    layer: Recurrence,
    state: StateLayer,
    out: Tensor,
    scratch: Scratch,
) -> None:
    assert layer.decay_floor is not None
    (tokens, count, size), chunks, to_base_2 = out.shape, len(packing.chunks), math.log2(math.e)
    faded, strengths = scratch.take(torch.float32, *out.shape), scratch.take(torch.float32, tokens, count)
    w, u, faded_keys, written = (scratch.take(out.dtype, *out.shape) for _ in range(4))
    scores, inverse = (scratch.take(out.dtype, tokens, count, CHUNK_TOKENS) for _ in range(2))
    inverse.zero_()  # only its lower half is set
    diagonal = scratch.take(torch.float32, tokens, count, _BLOCK_TOKENS)
    _channel_gates[(chunks, count * size // _GATE_COLUMNS)](
        steps, segments, packing.chunks, layer.decay_log, layer.step_bias, faded, strengths,
        layer.decay_floor * to_base_2, steps.stride(0), layer.strength_column - layer.step_column,
        segments.stride(0), count, size, _GATE_COLUMNS,
    )  # fmt: skip
    by_chunk = partial(launch, packing=packing, layer=layer, q=heads.query, chunk_indices=packing.chunks)
    within = partial(
        by_chunk, k=heads.key, g=faded, beta=strengths, Aqk=scores, scale=layer.query_scale, BC=_BLOCK_TOKENS
    )
    parts, shift = CHUNK_TOKENS // _BLOCK_TOKENS, _MIDDLE_DECAY * to_base_2
    within("kda_blocks", (chunks, parts, count), Akk=diagonal, BK=size, GATE_SHIFT=shift, USE_GATHER=False)
    within("kda_solve", (chunks, count), Akkd=diagonal, Akk=inverse, NC=parts, USE_SAFE_GATE=True)
    by_chunk(
        "kda_writes", (chunks, count), k=heads.key, qg=None, kg=faded_keys, v=heads.value, beta=strengths,
        w=w, u=u, A=inverse, gk=faded, V=size, STORE_QG=False, STORE_KG=True,
    )  # fmt: skip
    at_chunks = carry_states(
        segments, packing, layer, state, scratch, k=faded_keys, v=u, w=w, v_new=written, g=None, gk=faded
    )
    by_chunk(
        "kda_outputs", (value_blocks("kda_outputs", layer) * chunks, count), v=written, g=faded, h=at_chunks,
        o=out, A=scores, scale=layer.query_scale, V=size, STATE_V_FIRST=False,
    )  # fmt: skip
