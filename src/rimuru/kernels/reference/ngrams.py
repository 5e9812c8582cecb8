"""The n-gram block: which rows of its table a token takes, and how their values join the streams.

Its conv page holds a request's latest tokens, and its SSM page the conv's latest inputs, oldest first.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.ngram_operands import LEAST_AGREEMENT, Hashing, NgramNorms
from rimuru.kernels.recurrent_operands import Round, Segment, StateLayer
from rimuru.kernels.reference.residual import token_ids
from rimuru.kernels.reference.segments import live_segments
from rimuru.kernels.reference.streams import norm_streams


def hash_ngrams(
    ids: Tensor, sampled: Tensor, round_: Round, hashing: Hashing, state: StateLayer, out: Tensor
) -> None:
    """Into the batch's rows of `out`, int64 [T, head]."""
    kept = len(hashing.multipliers) - 1
    known = token_ids(ids, sampled)
    positions = round_.segments[round_.segments[:, Segment.COUNT] > 0, Segment.POSITION].tolist()
    pages = live_segments(round_, state.pool, state.conv_index, torch.int32, kept)
    for position, (rows, _, page) in zip(positions, pages, strict=True):
        history = torch.cat((page if position else page.fill_(hashing.boundary), known[rows]))
        page.copy_(history[-kept:])
        out[rows] = ngram_rows(history, hashing)


def ngram_rows(history: Tensor, hashing: Hashing) -> Tensor:
    """int64 [token, head], for each token of `history` that ends a whole n-gram of the longest kind."""
    kept = len(hashing.multipliers) - 1
    ngrams = history.unfold(0, kept + 1, 1).flip(1)  # the newest first
    earlier = ngrams[:, 1:]
    earlier[(earlier == hashing.boundary).cumsum(1) > 0] = hashing.boundary
    mixed = ngrams * hashing.multipliers
    for age in range(1, kept + 1):
        mixed[:, age] ^= mixed[:, age - 1]
    by_head = mixed[:, 1:].repeat_interleave(len(hashing.sizes) // kept, 1)
    return by_head % hashing.sizes + hashing.offsets


def gate_ngrams(projected: Tensor, norms: NgramNorms, streams: Tensor) -> None:
    """`projected` is [T, streams + 1, hidden]: a key for each stream, then one value.

    Each stream gains as much of the value as it agrees with its key. The norm of that replaces the key.
    """
    keys, value = projected[:, :-1], projected[:, -1:]
    products = norm_streams(keys, norms.key) * norm_streams(streams, norms.query)
    agreement = products.sum(-1, keepdim=True) * streams.shape[-1] ** -0.5
    gated = (agreement.abs().clamp(min=LEAST_AGREEMENT).sqrt() * agreement.sign()).sigmoid() * value
    streams.copy_(streams + gated)
    keys.copy_(norm_streams(gated, norms.conv))


def convolve_ngrams(
    inputs: Tensor, round_: Round, weights: Tensor, dilation: int, state: StateLayer, streams: Tensor
) -> None:
    """Adds the SiLU of a causal conv to `streams`. Both it and `inputs` are [T, channel].

    `weights` are [tap, channel]. The taps are `dilation` tokens apart, and the last meets the newest.
    """
    kept = (len(weights) - 1) * dilation
    pages = live_segments(round_, state.pool, state.ssm_index, inputs.dtype, kept, inputs.shape[1])
    for rows, _, page in pages:
        history = torch.cat((page, inputs[rows]))
        page.copy_(history[-kept:])
        taps = history.unfold(0, kept + 1, 1)[..., ::dilation]
        streams[rows] = streams[rows] + F.silu((taps * weights.T.float()).sum(-1))
