"""The memory plan with an estimate in place of the warm-up, and whether it has room for a draft head."""

from dataclasses import replace

from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.machine import MachineMemory
from rimuru.engine.sizing.packing import packs, with_packing
from rimuru.engine.sizing.plan import MemoryPlan, plan_memory, with_overhead
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec

_LEAST_ROOM_SHARE = 0.75  # of the pool's room for requests, which a draft head must leave them


def estimate_plan(
    spec: ModelSpec, config: EngineConfig, machine: MachineMemory
) -> tuple[ModelSpec, MemoryPlan]:
    """`spec` is the rank's slice, and is returned with any packing."""
    if packs(spec, config, machine):
        spec = with_packing(spec, config)
    plan = plan_memory(spec, config, machine)
    if machine.card is not None:
        working = budget.working_bytes(spec, plan.needs, plan.pass_tokens)
        plan = with_overhead(plan, replace(machine, card=machine.card._replace(overhead=working)))
    return spec, plan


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
    geometry = plan.needs.geometry
    longest_request = -(-plan.needs.max_model_len // geometry.kv_tokens) * geometry.kv_bytes
    if _request_room(plan) < min(longest_request, _LEAST_ROOM_SHARE * _request_room(without)):
        return "it would take over a quarter of the room for requests"
    return None


def _request_room(plan: MemoryPlan) -> int:
    """The most bytes of keys and values that one request can have."""
    return plan.pool_bytes - plan.needs.least_pool_bytes + plan.needs.geometry.huge_bytes
