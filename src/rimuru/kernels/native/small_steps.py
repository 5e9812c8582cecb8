"""Kernels for steps of a few tokens on the CPU back end (csrc/small_steps.cpp).

There the references spend their time starting a hundred small operations a layer. Each of these has its
reference's signature, and hands it the steps and the variants that the C++ does not take.
"""

import ctypes
import time
from ctypes import c_bool, c_float, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any

from torch import Tensor

from rimuru.kernels.native import library
from rimuru.kernels.native.tensors import ROW_DTYPES, Rows, rows_of
from rimuru.kernels.operands import (
    Counters,
    ExpertUses,
    KVLayer,
    Mixture,
    Norm,
    Placement,
    Residual,
    Rotary,
    Routing,
    Sequences,
    Tokens,
)
from rimuru.kernels.reference import attention, moe, rope
from rimuru.kernels.reference.residual import add_norm as reference_add_norm
from rimuru.kernels.reference.routing import route_softmax as reference_route
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT

# Beyond these, torch's threads and wider vectors can make up for its starts.
_MAX_TOKENS, _MAX_CONTEXT = 32, 512
_MAX_HEAD_SIZE = 256


class _Norm(ctypes.Structure):
    _fields_ = (("weight", Rows), ("eps", c_float))


class _Residual(ctypes.Structure):
    _fields_ = (
        *(("hidden", Rows), ("normed", Rows), ("norm", _Norm)),
        *(("scale", c_float), ("tokens", c_int32), ("width", c_int32)),
    )


class _Routing(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("ids", "weights", "counts")),
        *((name, c_int32) for name in ("experts", "top_k")),
    )


class _Heads(ctypes.Structure):
    _fields_ = (("pages", Rows), *((name, c_int32) for name in ("page_tokens", "kv_heads", "size", "heads")))


_ARGUMENTS: dict[str, list[Any]] = {
    "add_norm": [Rows, _Residual],
    "route": [Rows, c_int32, c_void_p, c_bool, _Routing, c_void_p, c_int64, c_void_p],
    "combine": [Rows, Rows, Rows, _Routing, c_void_p, _Residual, c_void_p],
    "rope_and_store": [Rows, c_int32, c_void_p, c_void_p, c_void_p, c_int32, _Norm, _Norm, _Heads],
    "attend": [Rows, c_int32, c_void_p, c_void_p, c_void_p, _Heads, c_float, Rows, library.Team],
}


@cache
def _function(name: str) -> Any:
    function = getattr(library.load(), f"rimuru_{name}")
    function.restype, function.argtypes = c_int32, _ARGUMENTS[name]
    return function


def _call(name: str, *arguments: object) -> None:
    if _function(name)(*arguments) == library.NO_RESOURCES:
        raise MemoryError(f"the host has no memory left for {name}")


def _norm(norm: Norm | None) -> _Norm:
    return _Norm() if norm is None else _Norm(rows_of(norm.weight), norm.eps)


def _residual(residual: Residual, norm: Norm) -> _Residual:
    return _Residual(
        rows_of(residual.hidden),
        rows_of(residual.normed),
        _norm(norm),
        residual.scale,
        *residual.hidden.shape,
    )


def _routing(routing: Routing) -> _Routing:
    ids, weights, counts, _ = routing
    return _Routing(ids.data_ptr(), weights.data_ptr(), counts.data_ptr(), counts.numel(), ids.shape[1])


def _heads(kv: KVLayer, heads: int) -> _Heads:
    pages = rows_of(kv.values, PAGE_UNIT // kv.values.itemsize)
    return _Heads(pages, kv.page_tokens, kv.num_kv_heads, kv.head_size, heads)


def _takes(kv: KVLayer) -> bool:
    return kv.values.dtype in ROW_DTYPES and kv.head_size <= _MAX_HEAD_SIZE


def add_norm(delta: Tensor, residual: Residual, norm: Norm) -> None:
    if delta.shape[0] > _MAX_TOKENS:
        reference_add_norm(delta, residual, norm)
        return
    _call("add_norm", rows_of(delta), _residual(residual, norm))


def route_softmax(
    logits: Tensor, renormalise: bool, routing: Routing, usage: ExpertUses, scales: Tensor | None = None
) -> None:
    if (tokens := logits.shape[0]) > _MAX_TOKENS or scales is not None:
        reference_route(logits, renormalise, routing, usage, scales)
        return
    usage.counters.numpy()[Counters.EXPERT_NS] -= time.perf_counter_ns()
    members = (routing.members.data_ptr(), routing.members.stride(0))
    inputs = (rows_of(logits), tokens, usage.weights.data_ptr(), renormalise)
    _call("route", *inputs, _routing(routing), *members, usage.scores.data_ptr())


def combine(
    mixture: Mixture,
    routing: Routing,
    placement: Placement,
    residual: Residual,
    norm: Norm | None,
    counters: Tensor,
) -> None:
    """Takes any number of tokens, since the reference widens every output before it sums."""
    if norm is None:
        moe.combine(mixture, routing, placement, residual, norm, counters)
        return
    terms, lanes = map(rows_of, mixture), placement.lanes.data_ptr()
    _call("combine", *terms, _routing(routing), lanes, _residual(residual, norm), counters.data_ptr())
    counters.numpy()[Counters.EXPERT_NS] += time.perf_counter_ns()


def rope_and_store(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv: KVLayer) -> None:
    rows, heads, _ = qkv.shape
    is_plain = not (rotary.v_norm or rotary.spread or rotary.table.ndim == 1 or tokens.mrope)
    if rows > _MAX_TOKENS or not _takes(kv) or not is_plain:
        rope.rope_and_store(qkv, tokens, rotary, kv)
        return
    places = (tokens.positions.data_ptr(), tokens.kv_pages.data_ptr())
    angles = (rotary.table.data_ptr(), rotary.table.shape[1] // 2)
    norms, target = (_norm(rotary.q_norm), _norm(rotary.k_norm)), _heads(kv, heads - 2 * kv.num_kv_heads)
    _call("rope_and_store", rows_of(qkv), rows, *places, *angles, *norms, target)


def attend(
    query: Tensor,
    sequences: Sequences,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
    sinks: Tensor | None = None,
) -> None:
    rows, heads, _ = query.shape
    is_short = rows == sequences.decoding and sequences.lengths.numpy().max() <= _MAX_CONTEXT
    if not is_short or sinks is not None or not _takes(kv):
        attention.attend(query, sequences, kv, scale, out, scratch, sinks)
        return
    lists = (sequences.lengths.data_ptr(), sequences.page_starts.data_ptr(), sequences.pages.data_ptr())
    _call(
        "attend", rows_of(query), rows, *lists, _heads(kv, heads), scale, rows_of(out), library.torch_team()
    )
