"""Operations that end in the residual stream's RMS norm."""

import torch
from torch import Tensor

from rimuru.kernels.operands import Norm, Residual


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """In float32."""
    return torch.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps)


def token_ids(ids: Tensor, sampled: Tensor) -> Tensor:
    """A negative id stands for `sampled[~id]`."""
    return torch.where(ids < 0, sampled[(~ids).clamp(min=0)], ids)


def embed(
    ids: Tensor | None, sampled: Tensor, table: Tensor, scale: float, residual: Residual, norm: Norm
) -> None:
    """Starts the residual. Without ids, `table` is by token."""
    rows = table if ids is None else table[token_ids(ids, sampled)]
    residual.hidden.copy_(rows.float() * scale)
    residual.normed.copy_(rms_norm(residual.hidden, norm))


def add_norm(delta: Tensor, residual: Residual, norm: Norm) -> None:
    residual.hidden.copy_(torch.add(residual.hidden.float(), delta, alpha=residual.scale))
    residual.normed.copy_(rms_norm(residual.hidden, norm))
