"""Decides at start what a model may draft with."""

import logging
from collections.abc import Callable
from dataclasses import replace

from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.shards import slice_spec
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


def settle_head(
    source: ModelSource, config: EngineConfig, obstacle: Callable[[ModelSpec, ModelSpec], str | None]
) -> tuple[ModelSource, EngineConfig]:
    """The model as it is served, and the settings for that. A head that nobody asked for by name is left out
    if `obstacle` has a reason, given the rank's slice with the head and without."""
    served, settings = as_served(source, config), config.speculative_config or SpeculativeConfig()
    if settings.method or not served.spec().drafts:
        return served, config
    lookup_only = replace(config, speculative_config=replace(settings, method="ngram"))
    plain = as_served(source, lookup_only)
    reason = obstacle(*(slice_spec(each.spec(), config.tensor_parallel_size) for each in (served, plain)))
    if reason is None:
        return served, config
    logger.info("The draft head is left out, since %s", reason)
    return plain, lookup_only


def make_speculator(
    spec: ModelSpec, config: EngineConfig, forecast: Forecast, max_rows: int
) -> Speculator | None:
    if not (config.speculates and spec.rolls_back):
        return None
    return Speculator(
        config.speculative_config or SpeculativeConfig(), spec.drafts, StepTimes(forecast), max_rows
    )
