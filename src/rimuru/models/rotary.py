"""The table of RoPE's angles, with any scaling for a longer context."""

import math

import torch
from torch import Tensor

from rimuru.blocks.attention import PairFactors, Proportional, Scaling, Yarn


def rotary_table(
    positions: int, size: int, theta: float, scaling: Scaling | None = None, tabled: bool = True
) -> Tensor:
    """See `Rotary.table`. Angles are formed in float32, as they were when the models were trained."""
    whole = scaling.head_size if isinstance(scaling, Proportional) else size
    periods = theta ** (torch.arange(0, size, 2, dtype=torch.float32) / whole)  # in positions a radian
    frequencies = 1.0 / periods
    if isinstance(scaling, PairFactors):
        frequencies /= torch.tensor(scaling.factors)
    elif not (scaling is None or isinstance(scaling, Proportional)):
        if isinstance(scaling, Yarn):
            kept = 1 - _stretched_share(size, theta, scaling)
        else:
            turns = scaling.original_positions / (math.tau / frequencies)
            kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
        frequencies = 1.0 / (scaling.factor * periods) * (1 - kept) + frequencies * kept
    if not tabled:
        return frequencies
    table = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies.repeat(2))
    table[:, : size // 2].cos_()
    table[:, size // 2 :].sin_()
    return table.mul_(scaling.attention_factor) if isinstance(scaling, Yarn) else table


def _stretched_share(size: int, theta: float, yarn: Yarn) -> Tensor:
    """0 for pairs that turn over `beta_fast` times in the original context, rising to 1 at `beta_slow`."""
    first, last = (
        size * math.log(yarn.original_positions / (turns * math.tau)) / (2 * math.log(theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
