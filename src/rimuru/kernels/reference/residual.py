"""Operations that end in the residual stream's RMS norm."""

import torch
from torch import Tensor

from rimuru.kernels.operands import Norm, Residual


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """In float32."""
    return torch.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)


def embed(ids: Tensor, sampled: Tensor, table: Tensor, scale: float, stream: Residual, norm: Norm) -> None:
    """Starts the stream. A negative id stands for `sampled[~id]`."""
    known = torch.where(ids < 0, sampled[(~ids).clamp(min=0)], ids)
    stream.hidden.copy_(table[known].float() * scale)
    stream.normed.copy_(rms_norm(stream.hidden, norm))


def add_norm(delta: Tensor, stream: Residual, norm: Norm) -> None:
    stream.hidden.copy_(torch.add(stream.hidden.float(), delta, alpha=stream.scale))
    stream.normed.copy_(rms_norm(stream.hidden, norm))
