"""The table of RoPE's angles, with YaRN's stretch where a model has one."""

import math

import torch
from torch import Tensor

from rimuru.models.spec import Yarn


def rotary_table(positions: int, size: int, theta: float, yarn: Yarn | None = None) -> Tensor:
    """See `Rotary.table`. Angles are formed in float32, as they were when the models were trained."""
    periods = theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)  # in positions a radian
    frequencies = 1.0 / periods
    if yarn is not None:
        kept = 1 - _stretched_share(size, theta, yarn)
        frequencies = 1.0 / (yarn.factor * periods) * (1 - kept) + frequencies * kept
    table = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies.repeat(2))
    table[:, : size // 2].cos_()
    table[:, size // 2 :].sin_()
    return table if yarn is None else table.mul_(yarn.attention_factor)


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
