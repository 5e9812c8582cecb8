"""Attention to latents as they lie in KV pages, where each is both the key and the value of all heads."""

import torch
from torch import Tensor

from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.latent_operands import Absorbed, Tails
from rimuru.kernels.operands import KVLayer, Sequences, Tokens
from rimuru.kernels.reference.indexer import live_sequences
from rimuru.kernels.reference.latents import entries_at, rotated
from rimuru.kernels.scratch import Scratch


def attend_latents(
    query: Absorbed,
    tokens: Tokens,
    sequences: Sequences,
    selection: SelectedTokens | None,
    tails: Tails,
    kv: KVLayer,
    scale: float,
    out: Tensor,
    scratch: Scratch,
) -> None:
    """A row sees its `selection`, or else every token up to its own. `out` is shaped as `query.latents`.

    Padding rows of `out` are left undefined.
    """
    rank, first_row = out.shape[2], query.first_row
    turned = rotated(query.tails, tokens.positions[first_row:][: len(out)], tails).to(out.dtype)
    queries = torch.cat((query.latents, turned), dim=2).float()
    for rows, _, pages in live_sequences(sequences):
        for row in range(max(rows.start, first_row), min(rows.stop, first_row + len(out))):
            if selection is None:
                positions = torch.arange(int(tokens.positions[row]) + 1, device=out.device)
            else:
                slot, size = (
                    torch.arange(int(selection.lengths[row]), device=out.device),
                    selection.entry_tokens,
                )
                positions = selection.entries[row, slot // size] * size + slot % size
            entries = entries_at(positions, pages, kv, out.dtype).float()
            shares = (queries[row - first_row] @ entries.T * scale).softmax(-1)
            out[row - first_row] = shares @ entries[:, :rank]
