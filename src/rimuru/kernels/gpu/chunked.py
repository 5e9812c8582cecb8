"""The recurrence over long segments, a chunk at a time, on fla-core's kernels.

They are launched from here because fla's own entry points make the host wait for the device, tune for minutes
and take their temporaries from torch's allocator, where a memory cap cannot bound them. Mamba2 is the delta
rule without its correction, so it runs on the same kernels with `w` at zero.
"""

import math
from functools import cache, partial
from importlib import import_module

import torch
import triton
import triton.language as tl
from torch import Tensor

from rimuru.kernels.gpu.common import blocks, page_pointer
from rimuru.kernels.gpu.segments import read_segment, softplus
from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Heads, Packing, Recurrence, StateLayer
from rimuru.kernels.scratch import Scratch

_LOG2_E = tl.constexpr(math.log2(math.e))
_STATE_ROWS = 32

# Each kernel's place in `fla.ops`, and one of the settings that fla would choose among.
_FLA = {
    "solve": (
        "gated_delta_rule.chunk_fwd.chunk_gated_delta_rule_fwd_kkt_solve_kernel",
        {"BC": 16, "BK": 64, "num_warps": 1},
    ),
    "writes": (
        "gated_delta_rule.wy_fast.recompute_w_u_fwd_kernel",
        {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 3},
    ),
    "states": (
        "common.chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64",
        {"BV": 32, "num_warps": 2, "num_stages": 2},  # with more warps it has a race on Blackwell
    ),
    "outputs": ("common.chunk_o.chunk_fwd_kernel_o", {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 3}),
    "kda_blocks": ("kda.chunk_intra.chunk_kda_fwd_kernel_intra_sub_chunk", {"num_warps": 2, "num_stages": 2}),
    "kda_solve": ("kda.chunk_intra.chunk_kda_fwd_kernel_inter_solve_fused", {"BK": 32, "num_warps": 2}),
    "kda_writes": (
        "kda.wy_fast.recompute_w_u_fwd_kda_kernel",
        {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2},
    ),
    "kda_outputs": (
        "gla.chunk.chunk_gla_fwd_kernel_o",
        {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    ),
}


@cache
def _fla_kernel(name: str) -> triton.JITFunction:
    """Without the heuristics and the tuner around it. Importing fla takes seconds, so only hybrids do."""
    module, _, kernel = _FLA[name][0].rpartition(".")
    return getattr(import_module(f"fla.ops.{module}"), kernel).fn.fn


def serves(layer: Recurrence, dtype: torch.dtype) -> bool:
    """fla would multiply float32 with 10 bits of precision, and larger keys overflow shared memory."""
    return dtype != torch.float32 and layer.key_size in (64, 128) and layer.value_size % _STATE_ROWS == 0


@triton.jit
def _gates(
    steps: tl.tensor,
    values: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    decay_log: tl.tensor,
    step_bias: tl.tensor,
    faded: tl.tensor,
    strengths: tl.tensor,
    written: tl.tensor,
    STRIDE: tl.constexpr,
    ENTRY: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """`faded` is the base-2 log of the decay since the chunk began. Mamba2 has no `strengths`."""
    chunk, head = chunks + 2 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    row, start, count, _, _ = read_segment(segments + tl.load(chunk) * ENTRY, 0)
    token = tl.load(chunk + 1) * CHUNK + tl.arange(0, CHUNK)
    live = token < count
    gates, entry = steps + (row + token) * STRIDE + head, (start + token) * HEADS + head
    step = softplus(tl.load(gates, mask=live, other=0.0).to(tl.float32) + tl.load(step_bias + head))
    tl.store(faded + entry, tl.cumsum(step, 0) * (-_LOG2_E * tl.exp(tl.load(decay_log + head))), mask=live)
    if strengths is not None:
        tl.store(strengths + entry, tl.sigmoid(tl.load(gates + HEADS, mask=live).to(tl.float32)), mask=live)
    else:
        for first in tl.static_range(0, VALUE_SIZE, BLOCK_V):
            cells = entry[:, None] * VALUE_SIZE + first + tl.arange(0, BLOCK_V)[None, :]
            value = tl.load(values + cells, mask=live[:, None]).to(tl.float32)
            tl.store(written + cells, value * step[:, None], mask=live[:, None])


@triton.jit(do_not_specialize=["page_index"])
def _exchange(
    states: tl.tensor,
    segments: tl.tensor,
    pool: tl.tensor,
    page_index: tl.tensor,
    TO_PAGES: tl.constexpr,
    ENTRY: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Between the pages and `states` [segment, value head, key size, value size], which fla works on."""
    head, segment = tl.program_id(1), tl.program_id(2)
    _, _, _, resumed, page = read_segment(segments + segment * ENTRY, page_index)
    k = tl.arange(0, KEY_SIZE)[None, :]
    v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    paged = page_pointer(pool, page) + (head * VALUE_SIZE + v) * KEY_SIZE + k
    dense = states + ((segment * tl.num_programs(1) + head) * KEY_SIZE + k) * VALUE_SIZE + v
    if TO_PAGES:
        tl.store(paged, tl.load(dense))
    else:
        tl.store(dense, tl.load(paged, mask=resumed, other=0.0))


def launch(
    name: str, grid: tuple[int, ...], packing: Packing, layer: Recurrence, **arguments: object
) -> None:
    _fla_kernel(name)[grid](
        cu_seqlens=packing.starts, T=len(packing.rows), H=layer.key_heads, HV=layer.value_heads,
        K=layer.key_size, BT=CHUNK_TOKENS, IS_VARLEN=True, **arguments, **_FLA[name][1],
    )  # fmt: skip


def value_blocks(name: str, layer: Recurrence) -> int:
    return blocks(layer.value_size, _FLA[name][1]["BV"])


def carry_states(
    segments: Tensor,
    packing: Packing,
    layer: Recurrence,
    state: StateLayer,
    scratch: Scratch,
    **writes: Tensor | None,
) -> Tensor:
    """Takes the pages through the chunks' `writes`, named as in fla. Gives each chunk's first state."""
    sequences, count, key_size, value_size = (
        len(segments),
        layer.value_heads,
        layer.key_size,
        layer.value_size,
    )
    states = scratch.take(torch.float32, sequences, count, key_size, value_size)
    # Sized by a bound on the chunks, so that the round with most tokens and segments takes most memory.
    at_chunks = scratch.take(
        layer.conv.dtype, len(packing.rows) // CHUNK_TOKENS + sequences, *states.shape[1:]
    )

    def exchange(to_pages: bool) -> None:
        _exchange[(value_size // _STATE_ROWS, count, sequences)](
            states, segments, state.pool.view(torch.float32), state.ssm_index, to_pages, segments.stride(0),
            key_size, value_size, _STATE_ROWS,
        )  # fmt: skip

    exchange(to_pages=False)
    launch(
        "states", (value_blocks("states", layer) * count * sequences,), packing, layer, **writes, h=at_chunks,
        h0=states, ht=states, chunk_offsets=packing.first_chunks, V=value_size, USE_G=writes["g"] is not None,
        USE_GK=writes["gk"] is not None, USE_INITIAL_STATE=True, STORE_FINAL_STATE=True,
        SAVE_NEW_VALUE=layer.delta, STATE_V_FIRST=False,
    )  # fmt: skip
    exchange(to_pages=True)
    return at_chunks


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
    """`steps` is the projection from its step columns on. Every segment is live."""
    (tokens, count, value_size), key_size, delta = out.shape, layer.key_size, layer.delta
    chunks, faded = len(packing.chunks), scratch.take(torch.float32, tokens, count)
    strengths = scratch.take(torch.float32, tokens, count) if delta else None
    w, u = scratch.take(out.dtype, tokens, count, key_size), scratch.take(out.dtype, *out.shape)
    written = scratch.take(out.dtype, *out.shape) if delta else None
    by_chunk = partial(
        launch, packing=packing, layer=layer, k=heads.key, g=faded, chunk_indices=packing.chunks, USE_G=True
    )
    _gates[(chunks * count,)](
        steps, heads.value, segments, packing.chunks, layer.decay_log, layer.step_bias, faded, strengths, u,
        steps.stride(0), segments.stride(0), count, value_size, CHUNK_TOKENS, _STATE_ROWS, num_warps=2,
    )  # fmt: skip
    if delta:
        inverse = scratch.take(out.dtype, tokens, count, CHUNK_TOKENS).zero_()  # only its lower half is set
        by_chunk("solve", (chunks, count), beta=strengths, A=inverse)
        by_chunk("writes", (chunks, count), v=heads.value, w=w, u=u, V=value_size, beta=strengths, A=inverse)
    else:
        w.zero_()
    at_chunks = carry_states(
        segments, packing, layer, state, scratch, k=heads.key, v=u, w=w, v_new=written, g=faded, gk=None
    )
    by_chunk(
        "outputs", (value_blocks("outputs", layer) * chunks, count), q=heads.query, v=written if delta else u,
        h=at_chunks, g_gamma=None, o=out, scale=layer.query_scale, V=value_size, USE_G_GAMMA=False,
        STATE_V_FIRST=False,
    )  # fmt: skip
