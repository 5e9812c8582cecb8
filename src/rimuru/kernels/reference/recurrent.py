"""The recurrence of a Gated DeltaNet, KDA or Mamba2 layer and the gated norm after it, for one round.

`projected` has the batch's rows. States are updated in place, and padding rows of results are undefined.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.recurrent_operands import CHUNK_TOKENS, Heads, Recurrence, Round, StateLayer
from rimuru.kernels.reference.residual import rms_norm
from rimuru.kernels.reference.segments import live_segments
from rimuru.kernels.scratch import Scratch


def _advance(
    memory: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, delta: bool
) -> Tensor:
    """Takes a chunk of tokens at once. All but `memory` are [value head, token, size or 1].

    Token by token this is: `memory *= exp(decay)`; `memory += outer(written, key)`; yield `memory @ query`.
    `written` is `strength * value`, less `strength * memory @ key` under the delta rule.
    """
    faded = decay.double().cumsum(1)  # differences of long sums lose too much in float32
    between = (faded - faded.mT).float().exp().tril()  # what is left at token i of a write at token j
    kept = faded.float().exp()
    written = strength * value
    if delta:
        written = torch.linalg.solve_triangular(
            strength * between * (key @ key.mT),
            written - strength * kept * (key @ memory.mT),
            upper=False,
            unitriangular=True,
        )
    out = kept * (query @ memory.mT) + (between * (query @ key.mT)) @ written
    memory.mul_(kept[:, -1:]).baddbmm_(written.mT * between[:, -1:], key)
    return out


def _recur_by_channel(
    memory: Tensor, projected: Tensor, heads: Heads, layer: Recurrence, out: Tensor
) -> None:
    """KDA, token by token, on one segment's rows."""
    assert layer.decay_floor is not None
    steps = (projected[:, layer.step_column :] + layer.step_bias).unflatten(1, (layer.value_heads, 1, -1))
    decays = (layer.decay_floor * (layer.decay_log.exp()[:, None, None] * steps).sigmoid()).exp()
    strengths = projected[:, layer.strength_column : layer.gate_column, None, None].float().sigmoid()
    columns = (part.float()[..., None] for part in heads)
    for target, decay, strength, query, key, value in zip(out, decays, strengths, *columns, strict=True):
        memory.mul_(decay)
        memory.add_(strength * (value - memory @ key) * key.mT)
        target.copy_((memory @ query)[..., 0] * layer.query_scale)


def recur(
    projected: Tensor,
    heads: Heads,
    round_: Round,
    layer: Recurrence,
    state: StateLayer,
    out: Tensor,
    scratch: Scratch,
) -> None:
    """`out` is shaped as `heads.value`."""
    count = layer.value_heads
    pages = live_segments(round_, state.pool, state.ssm_index, torch.float32, *out.shape[1:], layer.key_size)
    for rows, packed, memory in pages:
        if layer.decay_floor is not None:
            own = Heads(*(part[packed] for part in heads))
            _recur_by_channel(memory, projected[rows], own, layer, out[packed])
            continue
        gates = projected[rows, layer.step_column :].float()
        step = F.softplus(gates[:, :count] + layer.step_bias)
        strength = gates[:, count:].sigmoid() if layer.delta else step
        query, key = (part[packed].repeat_interleave(count // layer.key_heads, 1) for part in heads[:2])
        decay = -layer.decay_log.exp() * step
        parts = (query, key, heads.value[packed], decay[..., None], strength[..., None])
        for target, *chunk in zip(*(part.split(CHUNK_TOKENS) for part in (out[packed], *parts)), strict=True):
            query, key, value, decay, strength = (part.float().transpose(0, 1) for part in chunk)
            result = _advance(memory, query * layer.query_scale, key, value, decay, strength, layer.delta)
            target.copy_(result.transpose(0, 1))


def gate_and_norm(
    projected: Tensor,
    recalled: Tensor,
    value: Tensor,
    round_: Round,
    layer: Recurrence,
    out: Tensor,
    squares: Tensor | None = None,
) -> None:
    """From `recur`'s result to the batch's rows of `out` [T, value heads * value size].

    Gated DeltaNet normalises each head and then gates. Mamba2 gates and then normalises each of its norm's
    groups. With one group, it leaves in the batch's rows of any `squares` [T] the square of its divisor.
    """
    rows = slice(round_.tokens) if round_.packing is None else round_.packing.rows
    gate = projected[rows, layer.gate_column : layer.step_column].float()
    gate = gate.sigmoid() if layer.sigmoid_gate else F.silu(gate)
    if layer.delta:
        result = rms_norm(recalled, layer.norm).flatten(1) * gate
    else:
        skipped = 0 if layer.skip is None else layer.skip[:, None] * value
        mixed = (recalled + skipped).flatten(1) * gate
        groups = mixed.unflatten(1, (layer.norm_groups, -1))
        result = torch.rms_norm(groups, groups.shape[-1:], eps=layer.norm.eps).flatten(1) * layer.norm.weight
        if squares is not None:
            squares[rows] = mixed.square().mean(1) + layer.norm.eps
    out[rows] = result.to(out.dtype)
