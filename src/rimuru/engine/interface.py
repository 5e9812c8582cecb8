"""The engine as its drivers see it. Importing this does not import torch."""

from collections.abc import Callable
from typing import Protocol

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.records import EngineStats, Limits, Refused, TokenEvent
from rimuru.sampling import SamplingParams

Emit = Callable[[list[TokenEvent] | Refused], None]


class SteppingEngine(Protocol):
    """All calls come from one thread."""

    @property
    def limits(self) -> Limits: ...

    def add(self, request_id: str, prompt: list[int], params: SamplingParams) -> None: ...

    def abort(self, request_id: str) -> None:
        """The request may have finished already."""

    def step(self, emit: Emit) -> bool:
        """False once nothing is left to do. `emit` must not call the engine. Any exception is fatal."""

    def peek(self) -> None:
        """Asks that `stats` soon show, once, which experts are resident."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...


def open_engine(source: ModelSource, config: EngineConfig) -> SteppingEngine:
    from rimuru.engine.engine import Engine

    return Engine(source, config)


def lead_torchrun(source: ModelSource, config: EngineConfig) -> SteppingEngine:
    """As rank 0 of the processes that `torchrun` started."""
    from rimuru.engine.engine import Engine
    from rimuru.engine.ranks.starting import torchrun_ranks

    return Engine(source, config, ranks=torchrun_ranks(source, config))
