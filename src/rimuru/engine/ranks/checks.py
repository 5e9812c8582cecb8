"""What the ranks compare before they serve."""

import logging
from dataclasses import asdict

import torch

from rimuru.checkpoint.source import ModelSource, Weights
from rimuru.config import EngineConfig, flag
from rimuru.distributed.group import Ranks
from rimuru.engine.profiles import identify
from rimuru.errors import StartupError

logger = logging.getLogger(__name__)

# Each machine may have its own. Of the last three, only rank 0's count.
_OWN_SETTINGS = {
    *("device", "device_memory", "gpu_memory_utilization", "pool_memory", "host_memory", "cpu_threads"),
    *("expert_host_memory", "repack_dir", "mmproj", "expert_profile", "save_expert_profile", "seed"),
}
_SLOW_BUS = 0.6  # of the fastest


def require_same_settings(ranks: Ranks, source: ModelSource, config: EngineConfig) -> None:
    """Under `torchrun`, each machine has its own command line and its own files."""
    own = {flag(name): str(value) for name, value in asdict(config).items() if name not in _OWN_SETTINGS}
    spec = source.spec()
    facts = asdict(spec) | {"layers": spec.num_layers}
    facts |= {f"layer {number}": layer for number, layer in enumerate(spec.layers)}
    own |= {f"the model's {name}": str(value) for name, value in facts.items()}
    first = ranks.first(own)
    if differences := [name for name in own if own[name] != first.get(name)]:
        name = differences[0]
        raise StartupError(
            f"{name} is {own[name]} here and {first.get(name)} on rank 0: give every machine the same "
            "command and the same model"
        )


def require_same_routers(ranks: Ranks, source: ModelSource, weights: Weights) -> None:
    """Machines may hold two revisions or fine-tunes of one shape, whose slices would add up to nonsense."""
    if ranks.shard.size == 1:
        return
    if source.spec().expert_layers:
        sample = list(identify(source, weights).router_sample)
    else:  # with no routers, the last norm stands in for them
        weights.read_dense("final_norm", gain := torch.empty(source.spec().hidden_size))
        sample = gain.tolist()
    own = repr(sample)  # as text, in which a NaN equals itself
    if own != ranks.first(own):
        raise StartupError(
            f"{source.name} has other weights here than rank 0's model: give every machine the same files, "
            "or the same commit with --revision"
        )


def report_buses(ranks: Ranks, own_rate: float) -> None:
    """Every step waits for the slowest rank. Rates are in bytes a second."""
    rates = ranks.links.gather(own_rate)
    if not ranks.leads:
        return
    logger.info("The cards' buses, all at once: %s GB/s", ", ".join(f"{rate / 1e9:.0f}" for rate in rates))
    if min(rates) < _SLOW_BUS * max(rates):
        logger.warning(
            "Rank %d's bus has %.0f%% of the fastest one's rate, and every miss waits for it: see whether "
            "its slot has fewer lanes",
            rates.index(min(rates)),
            100 * min(rates) / max(rates),
        )
