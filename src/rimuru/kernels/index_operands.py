"""What the kernels of sparse attention take. See `operands` for the conventions.

An entry stands for a run of `entry_tokens` tokens. An index is a `KVLayer` with one key for each whole entry.
"""

from typing import NamedTuple

from torch import Tensor

from rimuru.kernels.operands import Norm


class SelectedTokens(NamedTuple):
    """The tokens that each row attends to: those of its chosen entries, then those of its unfinished one."""

    entries: Tensor  # [T, most that are chosen + 1], ascending
    lengths: Tensor  # [T], in tokens; 0 on padding
    entry_tokens: int

    @property
    def most_chosen(self) -> int:
        return self.entries.shape[1] - 1


class KeyGates(NamedTuple):
    """Each key passes a layer norm, and is weighed by its logits and those of its place in the entry."""

    norm: Norm
    norm_bias: Tensor
    biases: Tensor  # float32 [token of an entry, size]
