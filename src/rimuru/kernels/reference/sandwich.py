"""The residual's operations where a norm also follows each block."""

from torch import Tensor

from rimuru.kernels.operands import Norm, Residual, Sandwich
from rimuru.kernels.reference.residual import rms_norm


def branch_norms(hidden: Tensor, experts: Norm, router_gain: Tensor, out: Tensor) -> None:
    """`out` [2, T, hidden] takes the experts' input, then the router's: which is divided by √hidden."""
    out[0] = rms_norm(hidden, experts)
    out[1] = rms_norm(hidden, Norm(router_gain, experts.eps)) * hidden.shape[1] ** -0.5


def add_normed(delta: Tensor, sandwich: Sandwich, residual: Residual, norm: Norm) -> None:
    """`delta` is [T, hidden], or with branches [2, T, hidden]. `residual.scale` is not used."""
    if sandwich.branch_gains is not None:
        first, second = (Norm(gain, sandwich.norm.eps) for gain in sandwich.branch_gains)
        delta = rms_norm(delta[0], first) + rms_norm(delta[1], second)
    total = residual.hidden.float() + rms_norm(delta, sandwich.norm)
    residual.hidden.copy_(total if sandwich.scale is None else total * sandwich.scale)
    residual.normed.copy_(rms_norm(residual.hidden, norm))
