"""Decides at start what a model may draft with."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.scheduler.policy.forecast import Forecast
from rimuru.scheduler.speculation.speculator import Speculator
from rimuru.scheduler.speculation.step_times import StepTimes
from rimuru.speculative import SpeculativeConfig

logger = logging.getLogger(__name__)


def check_speculation(source: ModelSource, config: EngineConfig) -> None:
    blocks = {type(block).__name__ for _, block in source.spec().blocks() if not block.rolls_back}
    cause = f"the state of its {' and '.join(sorted(blocks))} cannot forget a wrong draft"
    if blocks and config.speculative_config is not None:
        raise StartupError(f"{source.name} cannot speculate, since {cause}: drop --speculative-config")
    if blocks and config.speculates:
        logger.info("This model gets no drafts, since %s", cause)


class NoRoomForHead(Exception):
    """The memory plan has failed with a draft head that nobody asked for."""


@contextmanager
def head_may_yield(spec: ModelSpec, config: EngineConfig) -> Iterator[None]:
    """Goes round the memory plan. One of several ranks may fail alone, so there the error stands."""
    try:
        yield
    except StartupError as error:
        is_asked = config.speculative_config and config.speculative_config.method
        if spec.drafts and not is_asked and config.tensor_parallel_size == 1:
            raise NoRoomForHead from error
        raise


def without_head(config: EngineConfig) -> EngineConfig:
    settings = replace(config.speculative_config or SpeculativeConfig(), method="ngram")
    return replace(config, speculative_config=settings)


def make_speculator(
    spec: ModelSpec, config: EngineConfig, forecast: Forecast, max_rows: int
) -> Speculator | None:
    if not (config.speculates and spec.rolls_back):
        return None
    return Speculator(
        config.speculative_config or SpeculativeConfig(), spec.drafts, StepTimes(forecast), max_rows
    )
