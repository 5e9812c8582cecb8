"""Attention to a window of latents and to compressed entries, in one softmax. Each is key and value."""

import torch
from torch import Tensor

from rimuru.kernels.compressed_operands import Entries, Ring
from rimuru.kernels.operands import Sequences, Tokens, Window
from rimuru.kernels.recurrent_operands import Round
from rimuru.kernels.reference.attention import from_stored
from rimuru.kernels.reference.indexer import keys_by_address
from rimuru.kernels.reference.rings import with_earlier
from rimuru.kernels.scratch import Scratch

_ROWS_AT_ONCE = 32


def _gather(entries: Entries, rows: slice, tokens: Tokens, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """[row, entry, size] as stored, and which of those count. Only these are read."""
    cache, length, selection = entries
    counts = (tokens.positions[rows] + 1 if selection is None else selection.lengths[rows]) // length
    slot = torch.arange(int(counts.max()), device=counts.device).expand(len(counts), -1)
    used = slot < counts[:, None]
    entry = (slot if selection is None else selection.entries[rows].gather(1, slot))[used]
    sequence = int((sequences.row_starts <= rows.stop - 1).sum()) - 1  # the last row's lists all the pages
    pages = sequences.pages[sequences.page_starts[sequence] + entry // cache.page_tokens]
    gathered = cache.values.new_zeros(*used.shape, cache.head_size)
    gathered[used] = keys_by_address(cache)[pages, entry % cache.page_tokens]
    return gathered, used


def attend_compressed(
    query: Tensor,
    latents: Tensor,
    tokens: Tokens,
    sequences: Sequences,
    round_: Round,
    window: Window,
    ring: Ring,
    entries: Entries | None,
    scratch: Scratch,
) -> None:
    """Overwrites `query` [round's token, head, size]. The ring has earlier `latents` [T, size]."""
    assert window.sinks is not None
    place, done = torch.arange(window.tokens, device=query.device), 0
    for own, position, known in with_earlier(latents, round_, ring, window.tokens - 1):
        for first in range(own.start, own.stop, _ROWS_AT_ONCE):
            rows = slice(first, min(first + _ROWS_AT_ONCE, own.stop))
            seen = torch.arange(rows.start, rows.stop, device=query.device)[:, None] - own.start + place
            heads = query[done : (done := done + len(seen))]
            keys, visible = known[seen], position + seen >= window.tokens - 1
            if entries is not None:
                gathered, used = _gather(entries, rows, tokens, sequences)
                keys = torch.cat((keys, from_stored(gathered, query.dtype)), dim=1)
                visible = torch.cat((visible, used), dim=1)
            scores = (heads.float() @ keys.float().mT * window.scale).where(visible[:, None], -torch.inf)
            shares = torch.cat((scores, window.sinks[:, None].expand(len(keys), -1, 1)), dim=2).softmax(2)
            heads.copy_(shares[:, :, :-1] @ keys.float())
