"""The keys of an indexer that pools them under learned gates."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.index_operands import KeyGates
from rimuru.kernels.operands import KVLayer, Tokens
from rimuru.kernels.recurrent_operands import Round, StateLayer
from rimuru.kernels.reference.attention import to_stored
from rimuru.kernels.reference.indexer import keys_by_address
from rimuru.kernels.reference.segments import live_segments


def pool_gated_keys(
    projected: Tensor, tokens: Tokens, round_: Round, gates: KeyGates, state: StateLayer, index: KVLayer
) -> None:
    """Stores each entry that the round finishes: in each column, a softmax-weighted mean of its keys.

    A row of `projected` is a key, then its logits. The SSM page holds the last rows, one short of an entry.
    """
    members, size = gates.biases.shape
    pages = live_segments(round_, state.pool, state.ssm_index, projected.dtype, members - 1, 2 * size)
    for rows, _, page in pages:
        known, before = torch.cat((page, projected[rows])), int(tokens.positions[rows.start]) % members
        page.copy_(known[1 - members :])
        lasts = torch.arange(rows.start - before - 1, rows.stop, members, device=known.device)[1:]
        whole = known[members - 1 - before :][: len(lasts) * members].float()
        keys, logits = whole.view(-1, members, 2, size).unbind(2)
        keys = F.layer_norm(keys, (size,), gates.norm.weight, gates.norm_bias, gates.norm.eps)
        pooled = to_stored(((logits + gates.biases).softmax(1) * keys).sum(1), index.values.dtype)
        slots, kv_pages = tokens.positions[lasts] // members % index.page_tokens, tokens.kv_pages[lasts]
        keys_by_address(index)[kv_pages[kv_pages >= 0], slots[kv_pages >= 0]] = pooled[kv_pages >= 0]
