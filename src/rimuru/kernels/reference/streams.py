"""A residual of several gated streams, [T, stream, hidden]. Gates' logits are divided by their number."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.kernels.operands import Norm


def norm_streams(streams: Tensor, norm: Norm) -> Tensor:
    """Each by itself, with its own part of the gain. In float32."""
    unit = torch.rms_norm(streams.float(), streams.shape[-1:], None, norm.eps)
    return unit * norm.weight.view(streams.shape[1:])


def write_streams(
    output: Tensor | None, logits: Tensor, streams: Tensor, norm: Norm | None, normed: Tensor
) -> None:
    """Adds any `output` [T, hidden] to each stream, times twice the sigmoid of `logits` [T, stream].

    Then, if there is a `norm`, it leaves the streams' norm in `normed`.
    """
    if output is not None:
        weights = 2 * (logits.float() / streams.shape[1]).sigmoid()
        streams.copy_(streams + weights[:, :, None] * output[:, None])
    if norm is not None:
        normed.copy_(norm_streams(streams, norm))


def read_streams(normed: Tensor, low: Tensor, up: Tensor, out: Tensor) -> None:
    """The streams' mean, each value under its gate. `low` is [T, rank], `up` [stream * hidden, rank]."""
    inner = F.silu(low.float() / normed.shape[1]).to(up.dtype)
    gates = (inner @ up.T).float().sigmoid()
    out.copy_((gates.view(normed.shape) * normed).mean(1))
