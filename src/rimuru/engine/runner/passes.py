"""What a forward pass leaves for the work that follows its sampling, and that work's graphs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from rimuru.engine.runner.graphs import DecodeGraphs
from rimuru.layers.batch import Batch, Replay

Sequel = Callable[["Pass"], None]


@dataclass(frozen=True, eq=False)
class Pass:
    """One that was captured stands for every replay of its graph."""

    batch: Batch
    states: Tensor  # [T, values]: what a draft head reads of each row
    replays: tuple[Replay, ...] | None  # None if it cannot have had drafts
    graphs: dict[Sequel, DecodeGraphs] = field(default_factory=dict)

    @classmethod
    def after(cls, batch: Batch, states: Tensor) -> Self:
        """Takes the replays out of the batch. They refer to it, and that cycle would hold on to tensors."""
        if batch.replays is None:
            return cls(batch, states, None)
        replays, batch.replays[:] = tuple(batch.replays), []
        return cls(batch, states, replays)

    @property
    def rows(self) -> int:
        return len(self.states)

    def run(self, sequel: Sequel) -> None:
        if sequel in self.graphs:
            self.graphs[sequel].replay(self.rows)
        else:
            sequel(self)


def capture_sequel(passes: Mapping[int, Pass], sequel: Sequel) -> None:
    """`passes` are by their rows, and the inputs are all padding."""
    graphs = DecodeGraphs(lambda shape: sequel(passes[shape.rows]), sorted(passes))
    for done in passes.values():
        done.graphs[sequel] = graphs
