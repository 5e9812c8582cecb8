"""What lies between an MLP's two products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rimuru.quant.formats import GATE_SLOPE, Activation


def activated(projected: Tensor, activation: Activation) -> Tensor:
    """In float32. `projected` is [T, width], or [T, 2 * width] with the gate first."""
    kind, limit = activation
    if kind == "relu2":
        return projected.float().relu().square_()
    gate, up = projected.float().chunk(2, dim=-1)
    if kind in ("gpt_oss", "clamped_silu"):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if kind == "gpt_oss":
        return gate * torch.sigmoid(GATE_SLOPE * gate) * (up + 1)
    return (F.gelu(gate, approximate="tanh") if kind == "gelu" else F.silu(gate)).mul_(up)


def activate(
    projected: Tensor, activation: Activation, out: Tensor, x: Tensor, scale_row: Tensor | None = None
) -> None:
    """With `scale_row` [1, hidden], a token's result is also multiplied by `sigmoid(x @ scale_row.T)`."""
    result = activated(projected, activation)
    out.copy_(result if scale_row is None else result.mul_((x.float() @ scale_row.float().T).sigmoid_()))
