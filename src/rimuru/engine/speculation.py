"""Decides at start what a model may draft with."""

import logging
from collections.abc import Callable
from dataclasses import replace

from rimuru.checkpoint.quantise import as_served, served_and_head_fault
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
    if blocks and config.speculation:
        logger.info("This model gets no drafts, since %s", cause)


def settle_head(
    source: ModelSource,
    config: EngineConfig,
    obstacle: Callable[[ModelSpec, ModelSpec], str | None],
    gather: Callable[[str | None], list[str | None]] = lambda own: [own],
    logs: bool = True,
) -> tuple[ModelSource, EngineConfig]:
    """The model as it is served, and the settings for that. A head that nobody asked for by name is left out
    if any rank cannot read it, or if `obstacle` has a reason, given the rank's slice with it and without."""
    served, fault = served_and_head_fault(source, config)
    if not may_leave_out_head(config):
        return served, config
    reason = next(filter(None, gather(fault)), None)
    if reason is None and not served.spec().drafts:
        return served, config
    plain = as_served(source, lookup_only := without_head(config))
    if reason is None:
        slices = (slice_spec(each.spec(), config.tensor_parallel_size) for each in (served, plain))
        reason = next(filter(None, gather(obstacle(*slices))), None)
    if reason is None:
        return served, config
    if logs:
        logger.info("The draft head is left out, which changes only the speed: %s", reason)
    return plain, lookup_only


def may_leave_out_head(config: EngineConfig) -> bool:
    return config.speculates and not (config.speculative_config and config.speculative_config.method)


def without_head(config: EngineConfig) -> EngineConfig:
    settings = config.speculative_config or SpeculativeConfig()
    return replace(config, speculative_config=replace(settings, method="ngram"))


def make_speculator(
    spec: ModelSpec, config: EngineConfig, forecast: Forecast, max_rows: int
) -> Speculator | None:
    if not (config.speculates and spec.rolls_back):
        return None
    return Speculator(
        config.speculative_config or SpeculativeConfig(), spec.drafts, StepTimes(forecast), max_rows
    )
