"""The per-head norms, RoPE and the KV write."""

import torch
from torch import Tensor

from rimuru.kernels.operands import KVLayer, Norm, Rotary, Tokens
from rimuru.kernels.reference.attention import pages_by_address, to_stored
from rimuru.kernels.reference.residual import rms_norm


def _rotate(heads: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor, spread: bool) -> Tensor:
    heads, pairs = heads.float() if norm is None else rms_norm(heads, norm), cos.shape[-1]
    apart = heads.shape[-1] // 2 if spread else pairs
    low, between, high, rest = heads.tensor_split((pairs, apart, apart + pairs), dim=-1)
    return torch.cat((low * cos - high * sin, between, high * cos + low * sin, rest), dim=-1)


def _angles(tokens: Tokens, table: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [T, 1, pair]."""
    pair = torch.arange(len(table) if table.ndim == 1 else table.shape[1] // 2, device=table.device)
    positions = tokens.positions[:, None, None]
    if (mrope := tokens.mrope) is not None:
        counts = torch.tensor((0, mrope.height_pairs, mrope.width_pairs), device=table.device)
        axis = torch.where(pair // 3 < counts[pair % 3], pair % 3, 0)
        positions = (positions + mrope.offsets[:, :1, axis]).clamp(min=0)
    if table.ndim == 1:
        return (positions * table).cos(), (positions * table).sin()
    return table[positions, pair], table[positions, pair + len(pair)]


def _rotate_queries(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv_heads: int) -> Tensor:
    """Gives the rotated keys and the values, in float32."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = _angles(tokens, rotary.table)
    if rotary.v_norm and rotary.k_norm is not None:
        value = torch.rms_norm(value.float(), value.shape[-1:], None, rotary.k_norm.eps)
    normed = (query, rotary.q_norm), (key, rotary.k_norm)
    heads = torch.cat((*(_rotate(*each, cos, sin, rotary.spread) for each in normed), value.float()), dim=1)
    if rotary.factors is not None:
        heads *= rotary.factors[:, None]
    query.copy_(heads[:, : query.shape[1]])
    return heads[:, query.shape[1] :].unflatten(1, (2, kv_heads))


def rope(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv_heads: int) -> None:
    """`qkv` is [T, heads + 2 * KV heads, head size]. Leaves all three as a cache would hold them."""
    qkv[:, qkv.shape[1] - 2 * kv_heads :] = _rotate_queries(qkv, tokens, rotary, kv_heads).flatten(1, 2)


def rope_and_store(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv: KVLayer) -> None:
    """Rotates queries in place, and stores keys and values."""
    live = tokens.kv_pages >= 0
    entries = _rotate_queries(qkv, tokens, rotary, kv.num_kv_heads)[live]
    slots = tokens.positions[live] % kv.page_tokens
    pages_by_address(kv)[tokens.kv_pages[live], :, :, slots] = to_stored(entries, kv.values.dtype)
