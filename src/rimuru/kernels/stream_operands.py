"""What the kernels of Sinkhorn streams take. See `operands` for the conventions. There are S streams."""

from typing import NamedTuple

from torch import Tensor


class Mixer(NamedTuple):
    """Gives a token's logits: S for reading, then, unless it is the head's, S for writing and S x S to mix.

    They are `matrix` times the token's streams, normalised together, times `scales`, plus `bias`.
    """

    matrix: Tensor  # float32 [logits, S * hidden]
    bias: Tensor  # float32 [logits]
    scales: Tensor  # float32: one for each of those runs of logits
    iterations: int  # of Sinkhorn's, which normalise the rows and then the columns
    eps: float  # keeps weights and their sums above zero
