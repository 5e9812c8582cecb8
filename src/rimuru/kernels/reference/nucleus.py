"""A draw from each row's nucleus: its likeliest tokens, as far as it takes for their mass to reach top-p."""

from typing import NamedTuple

import torch
from torch import Tensor

MIXERS = 0x7FEB_352D, 0x46CA_68B5  # odd, and small enough for products in 64 signed bits
_WORD = 0xFFFF_FFFF


class Draws(NamedTuple):
    """Each is contiguous, with an entry for every row."""

    temperature: Tensor  # float32
    top_p: Tensor  # float32
    keys: Tensor  # int64: all the chance that there is in a draw


def _mixed(word: Tensor) -> Tensor:
    for mixer in MIXERS:
        word = (word ^ word >> 16) * mixer & _WORD
    return word ^ word >> 16


def gumbel_noise(keys: Tensor, columns: int) -> Tensor:
    """float32 [rows, columns], and finite."""
    word = _mixed((torch.arange(columns, device=keys.device) * MIXERS[0] ^ keys[:, None]) & _WORD)
    word = _mixed(word + (keys[:, None] >> 32) & _WORD)
    uniform = ((word.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def draw_from_nucleus(logits: Tensor, draws: Draws) -> Tensor:
    """The token whose score and Gumbel noise sum highest. Of equal logits, the lower column ranks first.

    A row with a NaN, or without a finite highest logit, gets any of its columns.
    """
    scores = (logits.float() - logits.amax(1, keepdim=True)) / draws.temperature[:, None]
    sums = scores + gumbel_noise(draws.keys, logits.shape[1])
    if (draws.top_p < 1).any():
        order, top_p = logits.argsort(dim=1, descending=True, stable=True), draws.top_p[:, None]
        mass = scores.gather(1, order).exp_().cumsum_(1)
        is_cut = (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)
        sums.masked_fill_(
            torch.zeros_like(sums, dtype=torch.bool).scatter_(1, order[:, 1:], is_cut), -torch.inf
        )
    return sums.argmax(1)
