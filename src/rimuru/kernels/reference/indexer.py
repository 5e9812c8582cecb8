"""An indexer's keys, and its choice among them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import KVLayer, Rotary, Sequences, Tokens
from rimuru.kernels.recurrent_operands import Round, StateLayer
from rimuru.kernels.reference.attention import from_stored, to_stored
from rimuru.kernels.reference.rope import rope
from rimuru.kernels.reference.segments import live_segments
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT

_QUERY_BLOCK = 256  # bounds the scores of a long prompt


def keys_by_address(index: KVLayer) -> Tensor:
    """[address, entry, size]. Rows overlap: only real pages mean anything."""
    unit = PAGE_UNIT // index.values.itemsize
    page = index.values.unfold(0, index.page_tokens * index.head_size, unit)
    return page.unflatten(1, (index.page_tokens, index.head_size))


def live_sequences(sequences: Sequences) -> Iterator[tuple[range, int, Tensor]]:
    """Each one's rows and length, and the list that starts with its pages."""
    starts, lengths, page_starts = (each.tolist() for each in sequences[:3])
    for first, end, length, page_start in zip(starts, starts[1:], lengths, page_starts, strict=False):
        if length:
            yield range(first, end), length, sequences.pages[page_start:]


def pool_keys(
    keys: Tensor,
    tokens: Tokens,
    round_: Round,
    rotary: Rotary,
    entry_tokens: int,
    state: StateLayer,
    index: KVLayer,
) -> None:
    """Stores each entry that the round finishes: its keys' mean, normalised, and rotated as its first key.

    `keys` is [T, size]. The SSM page holds the float32 sum of the unfinished entry's keys.
    """
    for rows, _, page in live_segments(round_, state.pool, state.ssm_index, torch.float32, keys.shape[1]):
        before = int(tokens.positions[rows.start]) % entry_tokens
        lasts = torch.arange(rows.start - before - 1, rows.stop, entry_tokens, device=keys.device)[1:]
        padded = F.pad(keys[rows].float(), (0, 0, before, entry_tokens))[: (len(lasts) + 1) * entry_tokens]
        padded[0] += page
        sums = padded.unflatten(0, (-1, entry_tokens)).sum(1)
        page.copy_(sums[-1])
        entries, pages = tokens.positions[lasts] // entry_tokens, tokens.kv_pages[lasts]
        means, firsts = sums[:-1, None] / entry_tokens, tokens._replace(positions=entries * entry_tokens)
        if tokens.mrope is not None:
            firsts = firsts._replace(mrope=tokens.mrope._replace(offsets=tokens.mrope.offsets[lasts, 1:]))
        rope(means, firsts, rotary._replace(q_norm=rotary.k_norm), 0)
        pooled, live = to_stored(means[:, 0], index.values.dtype), pages >= 0
        keys_by_address(index)[pages[live], entries[live] % index.page_tokens] = pooled[live]


def select_entries(
    query: Tensor,
    tokens: Tokens,
    sequences: Sequences,
    index: KVLayer,
    max_entries: int,
    out: SelectedTokens,
    scratch: Scratch,
    weights: Tensor | None = None,
) -> None:
    """Chooses the whole entries with the best scores, and of equal ones the earlier.

    A score is the sum of the positive products of a key with the heads of `query` [T, head, size], each
    times any of `weights` [T, head]. No sequence has more than `max_entries`.
    """
    size, most = out.entry_tokens, out.most_chosen
    out.entries.copy_(torch.arange(most + 1, device=query.device))
    out.lengths.copy_(torch.where(tokens.kv_pages >= 0, tokens.positions + 1, 0))
    for rows, length, pages in live_sequences(sequences):
        entry = torch.arange(length // size, device=query.device)
        stored = keys_by_address(index)[pages[entry // index.page_tokens], entry % index.page_tokens]
        keys = from_stored(stored, query.dtype).float()
        choosing = rows[max(len(rows) - 1 - length + (most + 1) * size, 0) :]  # the others take all they see
        for first in choosing[::_QUERY_BLOCK]:
            part = slice(first, min(first + _QUERY_BLOCK, rows.stop))
            whole, rest = out.lengths[part] // size, out.lengths[part] % size
            products = (query[part].float() @ keys.T).relu() * (
                1 if weights is None else weights[part, :, None]
            )
            scores = products.sum(1).where(entry < whole[:, None], -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :most]
            out.entries[part] = torch.column_stack((best.sort().values, whole))
            out.lengths[part] = most * size + rest
