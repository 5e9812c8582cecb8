"""What the kernels of an n-gram block take. See `operands` and `recurrent_operands` for the conventions."""

from typing import NamedTuple

from torch import Tensor

from rimuru.kernels.operands import Norm

LEAST_AGREEMENT = 1e-6  # of a key with a stream, before its root is taken


class Hashing(NamedTuple):
    """The heads lie in equal runs: one for the last two tokens, the next for the last three, and so on.

    A head's row is the exclusive or of each token times its multiplier, modulo its size, plus its offset.
    """

    multipliers: Tensor  # int64 [tokens in the longest n-gram], the newest first
    sizes: Tensor  # int64 [head]
    offsets: Tensor  # int64 [head]
    boundary: int  # the token that stands for all that lie before it, and before the first


class RowMailbox(NamedTuple):
    """All but `sent` are in host memory.

    The sender writes `ids` and their count `request[1]`, and then, with release order, the next sequence
    number to `request[0]`. The readers write `rows`, and then the same number to `done`.
    """

    request: Tensor
    done: Tensor
    ids: Tensor  # int64 [T, head]
    rows: Tensor  # [T, heads * values in a row]
    sent: Tensor  # the last sequence number


class NgramNorms(NamedTuple):
    """Each has a gain for every stream, and normalises the streams apart."""

    key: Norm
    query: Norm
    conv: Norm
