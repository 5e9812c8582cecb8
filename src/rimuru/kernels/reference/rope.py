"""The per-head norms, RoPE and the KV write."""

import torch
from torch import Tensor

from rimuru.kernels.operands import KVLayer, Norm, Rotary, Tokens
from rimuru.kernels.reference.attention import pages_by_address
from rimuru.kernels.reference.residual import rms_norm


def _rotate(heads: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    heads, half = heads.float() if norm is None else rms_norm(heads, norm), cos.shape[-1]
    low, high, rest = heads.tensor_split((half, 2 * half), dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=-1)


def rope_and_store(qkv: Tensor, tokens: Tokens, rotary: Rotary, kv: KVLayer) -> None:
    """`qkv` is [T, heads + 2 * KV heads, head size]. Rotates queries in place; stores keys and values."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv.num_kv_heads, *[kv.num_kv_heads] * 2], dim=1)
    cos, sin = rotary.table[tokens.positions, None].tensor_split(2, dim=-1)
    query.copy_(_rotate(query, rotary.q_norm, cos, sin))
    entries = torch.stack((_rotate(key, rotary.k_norm, cos, sin).to(qkv.dtype), value), dim=1)
    live = tokens.kv_pages >= 0
    pages_by_address(kv)[tokens.kv_pages[live], :, :, tokens.positions[live] % kv.page_tokens] = entries[live]
