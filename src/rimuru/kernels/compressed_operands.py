"""What the kernels of compressed attention take. See `operands` for the conventions.

`frequencies` are RoPE's, float32, in radians a position: one for each neighbouring pair at a head's end. A
table of their angles would take 256 MiB for a million positions, so kernels compute those.
"""

from typing import NamedTuple

from torch import Tensor

from rimuru.kernels.index_operands import SelectedTokens
from rimuru.kernels.operands import KVLayer, Norm


class Ring(NamedTuple):
    """A request's rows for its latest tokens, in one of its state pages. Position p has slot p % `slots`."""

    values: Tensor  # in the model's type, from which a page's address leads to the first slot
    page_index: int  # among a request's state pages
    slots: int
    width: int  # of a slot


class Compression(NamedTuple):
    """A token's row has its values and then its gates. If entries overlap, each of those is two series: the
    first for the next entry, and the second for its own.
    """

    bias: Tensor  # float32 [token of an entry, series * size]: added to the gates
    norm: Norm
    frequencies: Tensor  # an entry is rotated as its first token


class Entries(NamedTuple):
    """Those that a row attends to: the selected ones, or else all that are whole at its position."""

    cache: KVLayer
    entry_tokens: int
    selection: SelectedTokens | None
