"""Makes engines. The server names these functions without calling them, so torch is imported late."""

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.engine.interface import SteppingEngine


def open_engine(source: ModelSource, config: EngineConfig) -> SteppingEngine:
    from rimuru.engine.engine import Engine

    return Engine(source, config)


def lead_torchrun(source: ModelSource, config: EngineConfig) -> SteppingEngine:
    """As rank 0 of the processes that `torchrun` started."""
    from rimuru.engine.engine import Engine
    from rimuru.engine.ranks.launcher import torchrun_ranks

    return Engine(source, config, ranks=torchrun_ranks(source, config))
