"""The memory plan with an estimate in place of the warm-up, and whether it has room for a draft head."""

from rimuru.config import EngineConfig
from rimuru.engine.sizing.machine import MachineMemory
from rimuru.engine.sizing.packing import packs, with_packing
from rimuru.engine.sizing.plan import MemoryPlan, plan_memory, with_estimated_overhead
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec

_LEAST_CONTEXT_SHARE = 0.75  # of the tokens that the pool has room for, which a draft head must leave


def estimate_plan(
    spec: ModelSpec, config: EngineConfig, machine: MachineMemory
) -> tuple[ModelSpec, MemoryPlan]:
    """`spec` is the rank's slice, and is returned with any packing."""
    if packs(spec, config, machine):
        spec = with_packing(spec, config)
    return spec, with_estimated_overhead(spec, plan_memory(spec, config, machine), machine)


def head_obstacle(
    drafting: ModelSpec, plain: ModelSpec, config: EngineConfig, machine: MachineMemory
) -> str | None:
    """Why a model is better served without its draft head, given its slices with that and without."""
    try:
        _, plan = estimate_plan(drafting, config, machine)
    except StartupError:
        return "the model has no room with it"
    try:
        _, without = estimate_plan(plain, config, machine)
    except StartupError:
        return None
    if plan.needs.uses_disk and not without.needs.uses_disk:
        return "with it, experts would have to stay on the disk"
    if plan.needs.uses_disk and not config.asks_for_drafts:
        return "experts stay on the disk, where only --speculation loads it"
    tokens, before = _pool_tokens(plan), _pool_tokens(without)
    if config.max_model_len is not None and tokens < config.max_model_len <= before:
        return "the pool would have no room for --max-model-len"
    if tokens < min(plan.needs.max_model_len, _LEAST_CONTEXT_SHARE * before):
        return "it would take over a quarter of the room for a request's tokens"
    return None


def _pool_tokens(plan: MemoryPlan) -> int:
    """The most that one request can have keys and values for. A head makes each token's larger."""
    geometry = plan.needs.geometry
    huge_pages = 1 + (plan.pool_bytes - plan.needs.least_pool_bytes) // geometry.huge_bytes
    return huge_pages * (geometry.huge_bytes // geometry.kv_bytes) * geometry.kv_tokens
