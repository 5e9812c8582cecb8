"""Compresses runs of tokens into entries."""

import torch
from torch import Tensor

from rimuru.kernels.compressed_operands import Compression, Ring
from rimuru.kernels.operands import KVLayer, Tokens
from rimuru.kernels.recurrent_operands import Round
from rimuru.kernels.reference.attention import to_stored
from rimuru.kernels.reference.indexer import keys_by_address
from rimuru.kernels.reference.pair_rope import norm_and_rotate
from rimuru.kernels.reference.rings import with_earlier


def compress(
    rows: Tensor, tokens: Tokens, round_: Round, ring: Ring, rule: Compression, out: KVLayer
) -> None:
    """Stores each entry that the round finishes. The ring's slots begin with earlier `rows`."""
    length, series = len(rule.bias), rule.bias.shape[1] // out.head_size
    member = torch.arange(series * length, device=rows.device)
    for own, position, known in with_earlier(rows, round_, ring, len(member) - 1):
        token = torch.arange(own.stop - own.start, device=rows.device)
        lasts = token[(position + token + 1) % length == 0]
        by_series = known.float().unflatten(1, (2, series, -1))
        values, gates = by_series[lasts[:, None] + member, :, member // length].unbind(2)
        gates = gates + rule.bias.unflatten(1, (series, -1))[member % length, member // length]
        exists = position + lasts[:, None] + member >= len(member) - 1
        means = (gates.where(exists[:, :, None], -torch.inf).softmax(1) * values).sum(1, keepdim=True)
        entries, pages = (position + lasts) // length, tokens.kv_pages[own][lasts]
        norm_and_rotate(means, rule.norm.eps, rule.norm.weight, rule.frequencies, entries * length, means)
        stored, live = to_stored(means[:, 0], out.values.dtype), pages >= 0
        keys_by_address(out)[pages[live], entries[live] % out.page_tokens] = stored[live]
