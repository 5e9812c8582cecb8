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


def _places(segment: Tensor, index: int, positions: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The pages of a ring that hold these positions, and the slots within them."""
    slot, page_tokens = positions % window.tokens, window.page_tokens or window.tokens
    return segment[Segment.PAGES + index + 2 * (slot // page_tokens)], slot % page_tokens


def fill_window(qkv: Tensor, heads: int, round_: Round, window: Window, state: StateLayer) -> None:
    """Puts the newest tokens of each segment that is not tentative into its rings. `heads` are queries."""
    kv_heads, size = (qkv.shape[1] - heads) // 2, qkv.shape[2]
    pool = _pages_by_address(state.pool.view(qkv.dtype), kv_heads, window.page_tokens or window.tokens, size)
    for segment in round_.segments[round_.segments[:, Segment.COUNT] > 0]:
        row, _, count, position, tentative = segment[: Segment.PAGES].tolist()
        newest = torch.arange(count if tentative else max(count - window.tokens, 0), count, device=qkv.device)
        fresh = qkv[row + newest, heads:].transpose(0, 1).split(kv_heads)
        for index, new in zip((state.ssm_index, state.conv_index), fresh, strict=True):
            pool[:, *_places(segment, index, position + newest, window)] = new


def attend_in_window(
    qkv: Tensor, round_: Round, window: Window, state: StateLayer, out: Tensor, scratch: Scratch
) -> None:
    """`qkv` [T, heads + 2 * KV heads, head size] is rotated already. It ends with `fill_window`."""
    heads, size = out.shape[1:]
    kv_heads, slots = (qkv.shape[1] - heads) // 2, window.tokens
    pool = _pages_by_address(state.pool.view(qkv.dtype), kv_heads, window.page_tokens or slots, size)
    for segment in round_.segments[round_.segments[:, Segment.COUNT] > 0]:
        row, _, count, position, _ = segment[: Segment.PAGES].tolist()
        last = torch.arange(count, device=qkv.device)
        if window.ahead is not None and round_.packing is not None:
            last += window.ahead[row : row + count]
        reach = int(last[-1]) + 1
        query, *fresh = qkv[row : row + reach].transpose(0, 1).split([heads, kv_heads, kv_heads])
        known = torch.arange(max(position - slots, 0), position + reach, device=qkv.device)
        old, context = len(known) - reach, []
        for index, new in zip((state.ssm_index, state.conv_index), fresh, strict=True):
            context.append(torch.cat((pool[:, *_places(segment, index, known[:old], window)], new), dim=1))
        for first in range(0, count, slots):  # so that the scores grow no faster than the prompt
            block = slice(first, min(first + slots, count))
            seen = slice(max(old + first - slots, 0), old + int(last[block][-1]) + 1)
            age = known[old:][block, None] - known[seen]
            visible = (known[seen] <= position + last[block, None]) & (age < slots)
            key, value = (part[:, seen] for part in context)
            out[row : row + count][block] = attend_with_sinks(
                query[:, block], key, value, visible, window.scale, window.sinks
            ).transpose(0, 1)
    fill_window(qkv, heads, round_, window, state)
