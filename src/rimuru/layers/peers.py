"""What a forward pass needs of the other ranks."""

from typing import Protocol

from torch import Tensor


class Peers(Protocol):
    """All ranks make the same calls in the same order. Each works in place, in stream order."""

    size: int  # of the group, this rank included

    def all_reduce_sum(self, values: Tensor) -> None:
        """Every rank gets the same bits."""

    def all_reduce_max(self, values: Tensor) -> None: ...

    def make_identical(self, values: Tensor) -> None:
        """For what every rank has computed from the same inputs, but unlike devices may round otherwise."""
