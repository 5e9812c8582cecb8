"""Attention to the tokens that an indexer has selected."""

import torch
from torch import Tensor

from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import KVLayer, Sequences
from rimuru.kernels.reference.attention import from_stored, pages_by_address
from rimuru.kernels.reference.indexer import live_sequences
from rimuru.kernels.scratch import Scratch

_GATHERED_VALUES = 1 << 22  # at a time


def attend_selected(
    query: Tensor,
    sequences: Sequences,
    selection: SelectedTokens,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
) -> None:
    """`query` and `out` are [T, heads, head size]. Padding rows of `out` are left undefined."""
    size = selection.entry_tokens
    for rows, _, pages in live_sequences(sequences):
        slot = torch.arange(int(selection.lengths[rows.start : rows.stop].max()), device=query.device)
        step = max(_GATHERED_VALUES // (len(slot) * kv.num_kv_heads * kv.head_size), 1)
        for first in rows[::step]:
            part = slice(first, min(first + step, rows.stop))
            used = slot < selection.lengths[part, None]
            positions = selection.entries[part, slot // size] * size + slot % size
            positions = positions.where(used, positions[:, :1])
            stored = pages_by_address(kv)[
                pages[positions // kv.page_tokens], :, :, positions % kv.page_tokens
            ]
            key, value = from_stored(stored, query.dtype).float().permute(2, 0, 3, 1, 4)  # [T, KV head, slot]
            scores = query[part].float().unflatten(1, (kv.num_kv_heads, -1)) @ key.mT * scale
            out[part] = (scores.where(used[:, None, None], -torch.inf).softmax(-1) @ value).flatten(1, 2)
