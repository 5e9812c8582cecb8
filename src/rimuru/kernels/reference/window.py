"""Attention over the last few tokens. Their keys and values are a request's state, in two rings.

Position `p` lies in slot `p % slots`. Keys take SSM pages and values conv pages, each laid out as
[KV head, slot, head size]. A ring is one page, or else it grows by pages of `Window.page_tokens` slots.
"""

import torch
from torch import Tensor

from rimuru.kernels.operands import Window
from rimuru.kernels.recurrent_operands import Round, Segment, StateLayer
from rimuru.kernels.reference.attention import attend_with_sinks
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT


def _pages_by_address(values: Tensor, kv_heads: int, slots: int, size: int) -> Tensor:
    """[KV head, address, slot, head size]. Addresses overlap: only real pages mean anything."""
    unit = PAGE_UNIT // values.itemsize
    addresses = (len(values) - kv_heads * slots * size) // unit + 1
    return values.as_strided((kv_heads, addresses, slots, size), (slots * size, unit, size, 1))


def attend_in_window(
    qkv: Tensor, round_: Round, window: Window, state: StateLayer, out: Tensor, scratch: Scratch
) -> None:
    """`qkv` [T, heads + 2 * KV heads, head size] is rotated already. The rings keep the newest tokens."""
    heads, size = out.shape[1:]
    kv_heads, slots = (qkv.shape[1] - heads) // 2, window.tokens
    page_tokens = window.page_tokens or slots
    pool = _pages_by_address(state.pool.view(qkv.dtype), kv_heads, page_tokens, size)
    for segment in round_.segments[round_.segments[:, Segment.COUNT] > 0]:
        row, _, count, position = segment[: Segment.PAGES].tolist()
        query, *fresh = qkv[row : row + count].transpose(0, 1).split([heads, kv_heads, kv_heads])
        known = torch.arange(max(position - slots, 0), position + count, device=qkv.device)
        old, slot = len(known) - count, known % slots
        kept, context = slice(-min(count, slots), None), []
        for index, new in zip((state.ssm_index, state.conv_index), fresh, strict=True):
            page, place = segment[Segment.PAGES + index + 2 * (slot // page_tokens)], slot % page_tokens
            context.append(torch.cat((pool[:, page[:old], place[:old]], new), dim=1))
            pool[:, page[kept], place[kept]] = new[:, kept]
        for first in range(0, count, slots):  # so that the scores grow no faster than the prompt
            block, seen = slice(first, first + slots), slice(max(old + first - slots, 0), old + first + slots)
            age = known[old:][block, None] - known[seen]
            key, value = (part[:, seen] for part in context)
            out[row : row + count][block] = attend_with_sinks(
                query[:, block], key, value, (age >= 0) & (age < slots), window.scale, window.sinks
            ).transpose(0, 1)
