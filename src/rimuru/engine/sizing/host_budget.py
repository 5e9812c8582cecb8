"""How much host RAM the experts and the host tier may take, and what gives way when it is short."""

from dataclasses import replace

import psutil

from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.budget import Needs
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.utils.host_memory import available_host_memory
from rimuru.utils.units import GIB, format_size

SYSTEM_RESERVE = 6 * GIB  # of the machine's RAM, for everything that is not the server
PROCESS_BYTES = 2 * GIB  # the server's two processes, with torch and CUDA but without weights
RANK_BYTES = 3 * GIB // 2  # each further rank's process, likewise


def room(config: EngineConfig) -> int:
    """For weights and the host tier together. Ask before any is loaded."""
    total = min(psutil.virtual_memory().total, config.host_memory or 1 << 62)
    return min(
        total - SYSTEM_RESERVE - PROCESS_BYTES, available_host_memory().available - budget.HOST_OVERHEAD
    )


def rank_room(machine_room: int, ranks: int, embeddings: int) -> int:
    """One of `ranks` on a machine gets this, besides its own part of their `embeddings` bytes."""
    return (machine_room - (ranks - 1) * RANK_BYTES - embeddings) // ranks


def limit_offloading(spec: ModelSpec, config: EngineConfig, host_room: int) -> EngineConfig:
    """On a GPU: the settings that keep on the device alone the experts for which the host has no room."""
    if config.expert_offload_limit is not None or config.memory_policy == "resident":
        return config
    needs = budget.assess(spec, config, on_gpu=True)
    left = host_room - needs.host_embedding_bytes - budget.asked_host_tier_bytes(needs, config)
    if needs.store_bytes <= left:
        return config
    return replace(config, expert_offload_limit=max(left, 0) // needs.geometry.expert_bytes)


def shortage(needs: Needs, config: EngineConfig, host_room: int) -> str:
    """Why `limit_offloading` changed the settings."""
    limit = f"--host-memory ({format_size(config.host_memory)}) and " if config.host_memory else ""
    experts, size = needs.experts, needs.geometry.expert_bytes
    return (
        f"Host RAM has room for {format_size(max(host_room, 0))} under {limit}"
        f"{available_host_memory().limit_name}, leaving {format_size(SYSTEM_RESERVE)} for the system. So "
        f"{experts.permanent} of {experts.total} experts ({format_size(experts.permanent * size)} of "
        f"{format_size(experts.total * size)}) stay on the GPU alone"
    )


def blame_ram(error: StartupError, cause: str) -> StartupError:
    """For a pool that cannot hold the experts which `limit_offloading` left on the GPU."""
    return StartupError(f"{error}. {cause}; with more RAM, or a quantised model, fewer would")


def require_within_limit(needed: int, config: EngineConfig, what: str, remedy: str) -> None:
    if config.host_memory is not None and needed > config.host_memory:
        raise StartupError(
            f"not enough host RAM for {what}: {format_size(needed)} needed, and --host-memory is "
            f"{format_size(config.host_memory)}; raise it, {remedy}"
        )
