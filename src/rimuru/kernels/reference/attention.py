"""Causal attention over KV pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.operands import KVLayer, Sequences
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT

_QUERY_BLOCK = 512  # bounds the mask and the scores of a long prompt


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
    query: Tensor, sequences: Sequences, kv: KVLayer, scale: float, out: Tensor, scratch: Scratch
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
        for block in range(first, end, _QUERY_BLOCK):
            rows = slice(block, min(block + _QUERY_BLOCK, end))
            seen = length - (end - rows.stop)
            visible = torch.ones(rows.stop - block, seen, dtype=torch.bool, device=query.device)
            out[rows] = F.scaled_dot_product_attention(
                query[None, rows].transpose(1, 2),
                context[None, 0, :, :seen],
                context[None, 1, :, :seen],
                attn_mask=visible.tril(seen - len(visible)),
                scale=scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
