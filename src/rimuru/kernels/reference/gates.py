"""Element-wise gates."""

from torch import Tensor


def soft_cap(values: Tensor, cap: float) -> None:
    """Bends `values` [T, width] in place, so that they stay within `cap` of zero."""
    values.copy_(values.float().div(cap).tanh_().mul_(cap))


def sigmoid_gate(values: Tensor, gate: Tensor) -> None:
    """Scales `values` [T, width] in place. The rows of `gate` may be strided."""
    values.mul_(gate.float().sigmoid())
