"""What every block's description tells."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

from rimuru.blocks.caches import Cache, PagedCache
from rimuru.blocks.weights import WeightSpec


class BlockCost(NamedTuple):
    """The work in a step, apart from reading weights and paged caches."""

    attention_width: int = 0  # the values of a query that meet every earlier token
    state_traffic: int = 0  # the bytes of a request's state that are read or written
    recurrent_bytes: int = 0  # of the state that every token of a prompt updates
    unread_values: int = 0  # that each token adds to paged caches, but only `state_traffic` of them are read


class Block(ABC):
    """Reads the normalised residual, which is `hidden` wide, and adds to it."""

    # Of its layer, by which the residual scheme names its weights: "attention", "mlp", or "streams" for a
    # block that works on several streams themselves.
    part: ClassVar[str]

    @abstractmethod
    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        """All but routed experts and the residual scheme's, by names that are unique within a layer."""

    @abstractmethod
    def sliced(self, ranks: int) -> Self:
        """What one rank holds, as a block of its own."""

    def caches(self) -> tuple[Cache, ...]:
        return ()

    @property
    def rolls_back(self) -> bool:
        """Whether it can forget rejected drafts. A paged cache is just overwritten, but a state needs
        `Batch.on_accept`. A model with a block that cannot gets no drafts.
        """
        return all(isinstance(cache, PagedCache) for cache in self.caches())

    def cost(self, value_bytes: int) -> BlockCost:
        """`value_bytes` is the size of the model's type."""
        return BlockCost()
