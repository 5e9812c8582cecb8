"""The start of each row's descending, stable order, without sorting the rest."""

import torch
from torch import Tensor

MOST_TOP_K = 128  # beyond this, a GPU sorts the whole row sooner


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Values and their columns, each [rows, count]. Of equal values, the lower column comes first.

    A row with a NaN gets any of its columns.
    """
    bits = (logits.float() + 0.0).view(torch.int32)  # the sum makes the two zeros one
    ranks = torch.where(bits < 0, bits ^ 0x7FFF_FFFF, bits).long()
    columns = ((ranks << 32) - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
    return logits.gather(1, columns), columns
