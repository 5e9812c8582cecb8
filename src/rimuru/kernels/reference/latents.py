"""Latents on their way into KV pages, and out of them."""

import torch
from torch import Tensor

from rimuru.kernels.latent_operands import Tails
from rimuru.kernels.operands import KVLayer, Norm, Sequences, Tokens
from rimuru.kernels.reference.attention import from_stored, to_stored
from rimuru.kernels.reference.indexer import keys_by_address
from rimuru.kernels.reference.residual import rms_norm


def rotated(values: Tensor, positions: Tensor, tails: Tails) -> Tensor:
    """[T, head, tail] in, and float32 out."""
    cos, sin = tails.table[positions, None].tensor_split(2, dim=-1)
    if tails.interleaved:
        low, high = values[..., 0::2].float(), values[..., 1::2].float()
    else:
        low, high = values.float().tensor_split(2, dim=-1)
    turned = low * cos - high * sin, high * cos + low * sin
    return torch.stack(turned, -1 if tails.interleaved else -2).flatten(-2)


def entries_at(positions: Tensor, pages: Tensor, kv: KVLayer, dtype: torch.dtype) -> Tensor:
    """Of the sequence whose list begins `pages`."""
    stored = keys_by_address(kv)[pages[positions // kv.page_tokens], positions % kv.page_tokens]
    return from_stored(stored, dtype)


def store_latents(
    projected: Tensor,
    tokens: Tokens,
    query_norm: Norm | None,
    norm: Norm,
    tails: Tails,
    kv: KVLayer,
    out: Tensor,
) -> None:
    """A row of `projected` is a query, then an entry, which is normalised, rotated and stored.

    With `query_norm` the query is a latent too, and `out` gets its norm.
    """
    query, latent, tail = projected.tensor_split((-kv.head_size, projected.shape[1] - tails.size), dim=1)
    if query_norm is not None:
        out.copy_(rms_norm(query, query_norm))
    entries = torch.cat(
        (rms_norm(latent, norm), rotated(tail[:, None], tokens.positions, tails)[:, 0]), dim=1
    )
    live = tokens.kv_pages >= 0
    slots = tokens.positions[live] % kv.page_tokens
    keys_by_address(kv)[tokens.kv_pages[live], slots] = to_stored(entries[live], kv.values.dtype)


def gather_latents(sequences: Sequences, sequence: int, first: int, kv: KVLayer, out: Tensor) -> None:
    """Copies a sequence's entries from position `first` on. Beyond its length, `out` gets zeros."""
    positions = torch.arange(first, first + len(out), device=out.device)
    positions = positions[positions < sequences.lengths[sequence]]
    pages = sequences.pages[int(sequences.page_starts[sequence]) :]
    out.zero_()[: len(positions)] = entries_at(positions, pages, kv, out.dtype)
