"""The causal conv of a recurrent layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.recurrent_operands import L2_EPS, Heads, Recurrence, Round, StateLayer
from rimuru.kernels.reference.segments import live_segments


def convolve(projected: Tensor, round_: Round, layer: Recurrence, state: StateLayer, out: Heads) -> None:
    """Ends in SiLU. Under the delta rule, queries and keys are then scaled to unit length.

    `projected` has the batch's rows. Conv pages are updated in place; padding rows of `out` are undefined.
    """
    taps, channels = layer.conv.shape
    weights, bias = layer.conv.float(), 0 if layer.conv_bias is None else layer.conv_bias.float()
    pages = live_segments(round_, state.pool, state.conv_index, projected.dtype, taps - 1, channels)
    for rows, packed, page in pages:
        inputs = torch.cat((page, projected[rows, :channels]))
        count = len(inputs) - len(page)
        page.copy_(inputs[count:])
        mixed = F.silu((inputs.unfold(0, taps, 1) * weights.T).sum(-1) + bias)
        for target, part in zip(out, mixed.split([heads[0].numel() for heads in out], dim=1), strict=True):
            part = part.view(count, *target.shape[1:])
            if layer.delta and target is not out.value:
                part = part * (part.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
            target[packed] = part
