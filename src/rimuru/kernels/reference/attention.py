"""Causal attention over KV pages."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rimuru.kernels.operands import KVLayer, Sequences
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT

_QUERY_BLOCK = 512  # bounds the mask and the scores of a long prompt
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def to_stored(values: Tensor, stored: torch.dtype) -> Tensor:
    """Pages of bytes hold E4M3, which saturates."""
    if stored == torch.uint8:
        return values.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    return values.to(stored)


def from_stored(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return stored.view(torch.float8_e4m3fn).to(dtype) if stored.dtype == torch.uint8 else stored


def pages_by_address(kv: KVLayer) -> Tensor:
    """[address, key or value, KV head, token, head size]. Rows overlap: only real pages mean anything."""
    head = kv.page_tokens * kv.head_size
    unit = PAGE_UNIT // kv.values.itemsize
    addresses = (kv.values.numel() - 2 * kv.num_kv_heads * head) // unit + 1
    return kv.values.as_strided(
        (addresses, 2, kv.num_kv_heads, kv.page_tokens, kv.head_size),
        (unit, kv.num_kv_heads * head, head, kv.head_size, 1),
    )


def attend(
    query: Tensor,
    sequences: Sequences,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
    sinks: Tensor | None = None,
) -> None:
    """`query` and `out` are [T, heads, head size]. Padding rows of `out` are left undefined."""
    pool = pages_by_address(kv)
    starts = sequences.row_starts.tolist()
    for first, end, length, page_start in zip(
        starts, starts[1:], sequences.lengths.tolist(), sequences.page_starts.tolist(), strict=False
    ):
        if length == 0:
            continue
        pages = sequences.pages[page_start : page_start - (-length // kv.page_tokens)]
        context = pool[pages].permute(1, 2, 0, 3, 4).flatten(2, 3)  # [key or value, KV head, token, size]
        context = from_stored(context, query.dtype)
        for block in range(first, end, _QUERY_BLOCK):
            rows = slice(block, min(block + _QUERY_BLOCK, end))
            seen = length - (end - rows.stop)
            visible = torch.ones(rows.stop - block, seen, dtype=torch.bool, device=query.device)
            key, value = context[:, :, :seen]
            out[rows] = attend_with_sinks(
                query[rows].transpose(0, 1), key, value, visible.tril(seen - len(visible)), scale, sinks
            ).transpose(0, 1)


def attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """[head, token, head size] in and out. A sink is a further key of zeros, whose mask holds its logit."""
    if sinks is not None:
        key, value = (F.pad(part, (0, 0, 0, 1)) for part in (key, value))
        mask = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        visible = torch.cat((mask, sinks[:, None, None].expand(-1, len(visible), 1)), dim=-1).to(query.dtype)
    # cuDNN's kernel reads past the end of a mask whose length is odd.
    with sdpa_kernel(SDPBackend.MATH) if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(
            query[None], key[None], value[None], attn_mask=visible, scale=scale, enable_gqa=True
        )[0]
