"""Element-wise gates."""

import torch.nn.functional as F
from torch import Tensor


def swiglu(gate_up: Tensor, x: Tensor, scale_row: Tensor | None, out: Tensor) -> None:
    """With `scale_row` [1, hidden], a token's result is also multiplied by `sigmoid(x @ scale_row.T)`."""
    gate, up = gate_up.float().chunk(2, dim=1)
    result = F.silu(gate).mul_(up)
    out.copy_(result if scale_row is None else result.mul_((x.float() @ scale_row.float().T).sigmoid_()))


def geglu(gate_up: Tensor, out: Tensor) -> None:
    gate, up = gate_up.float().chunk(2, dim=1)
    out.copy_(F.gelu(gate, approximate="tanh").mul_(up))


def soft_cap(values: Tensor, cap: float) -> None:
    """Bends `values` [T, width] in place, so that they stay within `cap` of zero."""
    values.copy_(values.float().div(cap).tanh_().mul_(cap))


def sigmoid_gate(values: Tensor, gate: Tensor) -> None:
    """Scales `values` [T, width] in place. The rows of `gate` may be strided."""
    values.mul_(gate.float().sigmoid())
