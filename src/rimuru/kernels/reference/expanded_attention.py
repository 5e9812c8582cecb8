"""A prompt's attention to keys and values that have been expanded from latents, a run of tokens at a time."""

import math

import torch
from torch import Tensor

from rimuru.kernels.latent_operands import Expanded, Tails
from rimuru.kernels.reference.latents import rotated

_QUERY_BLOCK = 128  # bounds the scores


def attend_expanded(
    query: Tensor, earlier: int, run: Expanded, tails: Tails, scale: float, out: Tensor, log_totals: Tensor
) -> None:
    """`query` is [row, head, key size + tail], not yet rotated, and its first row has position `earlier`.

    Runs come in order, from position 0. Between them, `out` [row, head, value size] holds the result so far,
    and `log_totals` [row, head] the base-2 logarithm of its softmax's denominator.
    """
    size, seen = run.keys.shape[2], run.first + torch.arange(len(run.keys), device=out.device)
    keys = torch.cat((run.keys, run.tails[:, None].expand(-1, query.shape[1], -1)), dim=2).float()
    if run.first == 0:
        out.zero_()
        log_totals.fill_(-torch.inf)
    for first in range(max(run.first - earlier, 0), len(query), _QUERY_BLOCK):
        rows = slice(first, first + _QUERY_BLOCK)
        positions = earlier + torch.arange(len(query), device=out.device)[rows]
        turned = rotated(query[rows, :, size:], positions, tails).to(query.dtype)
        scores = torch.einsum("rhs,ths->rht", torch.cat((query[rows, :, :size], turned), 2).float(), keys)
        scores = (scores * scale).where(seen <= positions[:, None, None], -torch.inf)
        scores = torch.cat((log_totals[rows, :, None] * math.log(2), scores), dim=2)
        shares = scores.softmax(-1)
        added = torch.einsum("rht,thv->rhv", shares[..., 1:], run.values.float())
        out[rows] = shares[..., :1] * out[rows] + added
        log_totals[rows] = scores.logsumexp(-1) / math.log(2)
