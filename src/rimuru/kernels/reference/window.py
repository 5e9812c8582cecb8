"""Attention over the last few tokens. Their keys and values are a request's state, in rings of fixed size.

A ring is [KV head, slot, head size], and position `p` lies in slot `p % slots`. Keys take a layer's first
state page and values its second.
"""

import torch
from torch import Tensor

from rimuru.kernels.operands import Window
from rimuru.kernels.recurrent_operands import Round, Segment, StateLayer
from rimuru.kernels.reference.attention import attend_with_sinks
from rimuru.kernels.reference.segments import live_segments


def attend_in_window(qkv: Tensor, round_: Round, window: Window, state: StateLayer, out: Tensor) -> None:
    """`qkv` [T, heads + 2 * KV heads, head size] is rotated already. The rings keep the newest tokens."""
    heads, size = out.shape[1:]
    kv_heads, slots = (qkv.shape[1] - heads) // 2, window.tokens
    positions = round_.segments[round_.segments[:, Segment.COUNT] > 0, Segment.POSITION].tolist()
    pages = (
        live_segments(round_, state.pool, index, qkv.dtype, kv_heads, slots, size)
        for index in (state.ssm_index, state.conv_index)
    )
    for position, (rows, _, keys), (_, _, values) in zip(positions, *pages, strict=True):
        query, *fresh = qkv[rows].transpose(0, 1).split([heads, kv_heads, kv_heads])
        known = torch.arange(max(position - slots, 0), position + query.shape[1], device=qkv.device)
        old = len(known) - query.shape[1]
        context = []
        for ring, new in zip((keys, values), fresh, strict=True):
            context.append(torch.cat((ring[:, known[:old] % slots], new), dim=1))
            ring[:, known[-slots:] % slots] = context[-1][:, -slots:]
        for first in range(0, query.shape[1], slots):  # so that the scores grow no faster than the prompt
            block, seen = slice(first, first + slots), slice(max(old + first - slots, 0), old + first + slots)
            age = known[old:][block, None] - known[seen]
            key, value = (part[:, seen] for part in context)
            out[rows][block] = attend_with_sinks(
                query[:, block], key, value, (age >= 0) & (age < slots), window.scale, window.sinks
            ).transpose(0, 1)
