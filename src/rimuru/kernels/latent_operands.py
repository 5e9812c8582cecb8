"""What the kernels of latent attention take. See `operands` for the conventions.

The cache is a `KVLayer` of one part and one head. An entry is a token's latent, then its key's rotated tail.
"""

from typing import NamedTuple

from torch import Tensor


class Tails(NamedTuple):
    """How the ends of queries and keys turn. They may be 0 wide."""

    table: Tensor  # see `Rotary.table`
    interleaved: bool  # whether neighbours turn together, or values that lie half a tail apart

    @property
    def size(self) -> int:
        return self.table.shape[1]


class Absorbed(NamedTuple):
    """The queries of some neighbouring rows, in the space of the latents."""

    first_row: int
    latents: Tensor  # [row, head, rank], contiguous
    tails: Tensor  # [row, head, tail], not yet rotated


class Expanded(NamedTuple):
    """The keys and values of some neighbouring tokens of one sequence."""

    first: int  # the position of the first
    keys: Tensor  # [token, head, key size], contiguous
    tails: Tensor  # [token, tail]
    values: Tensor  # [token, head, value size], contiguous
