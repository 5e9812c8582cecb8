"""A norm of each head, and RoPE on the neighbouring pairs at its end."""

import torch
from torch import Tensor


def norm_and_rotate(
    heads: Tensor,
    eps: float | None,
    gain: Tensor | None,
    frequencies: Tensor | None,
    positions: Tensor,
    out: Tensor,
    backwards: bool = False,
) -> None:
    """[T, head, size] in and out, which may be one tensor. The norm needs `eps`, and RoPE `frequencies`."""
    values = heads.to(torch.float32, copy=True)
    if eps is not None:
        values = torch.rms_norm(values, values.shape[2:], gain, eps)
    if frequencies is not None:
        angles = torch.outer(positions.float(), -frequencies if backwards else frequencies)[:, None]
        even, odd = values[..., -2 * len(frequencies) :].unflatten(2, (-1, 2)).unbind(3)
        turned = even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin()
        values[..., -2 * len(frequencies) :] = torch.stack(turned, dim=3).flatten(2)
    out.copy_(values)
