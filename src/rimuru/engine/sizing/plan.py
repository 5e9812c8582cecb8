"""The memory plan: a pure function of a model's spec, the settings and a machine, for server and planner.

When host memory is short, the host tier gives way first. Then experts stay on the GPU alone. If the GPU
cannot hold so many, they stay on the disk instead, and RAM is a cache over it.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace

from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.budget import Needs
from rimuru.engine.sizing.machine import READER_BYTES, SYSTEM_RESERVE, MachineMemory
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.utils.units import format_size

_PIN_REMEDY = (
    "on Linux, set `ulimit -l unlimited` (`--ulimit memlock=-1` for a container); "
    "under WSL2, Windows sets this limit"
)


@dataclass(frozen=True)
class MemoryPlan:
    """Of one rank."""

    config: EngineConfig  # with any offload limit, or bound on the store, that the plan chose
    needs: Needs
    pool_bytes: int
    tier_bytes: int
    pass_tokens: int
    shortage: str | None  # why experts stay on the GPU alone, where the settings did not ask for that

    @property
    def pinned_bytes(self) -> int:
        """On a GPU."""
        return self.needs.store_bytes + self.needs.host_weight_bytes + self.tier_bytes


def plan_memory(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> MemoryPlan:
    """`spec` is the rank's slice. Raises a `StartupError`, with cause and remedy, if it does not fit."""
    bound = store_bound(spec, config, machine)
    try:
        return _plan(spec, replace(config, expert_host_memory=bound), machine)
    except StartupError as error:
        smaller = _with_smaller_store(spec, config, machine)
        if smaller is None or (obstacle := _obstacle(spec, smaller, machine)) in (None, str(error)):
            raise
        raise StartupError(f"{error}. Nor does it fit with experts on the disk: {obstacle}") from None


def store_bound(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> int | None:
    """The value of --expert-host-memory to go by: a lower one, where only that lets the model start."""
    if machine.most_stored is not None:
        return machine.most_stored
    if _obstacle(spec, config, machine):
        smaller = _with_smaller_store(spec, config, machine)
        if smaller is not None and not _obstacle(spec, smaller, machine):
            return smaller.expert_host_memory
    return config.expert_host_memory


def _with_smaller_store(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> EngineConfig | None:
    """One that RAM has room for, or else the smallest. `None` if the store is no larger than that."""
    needs = budget.assess(spec, config, on_gpu=machine.card is not None)
    # Without a GPU the pool is RAM too, and the better place for experts.
    room = 0 if machine.card is None else _store_room(replace(needs, store_limit=0), config, machine)
    own = max(room, needs.shares.store_bytes(needs.shares.store_pages(0)))
    if own >= needs.store_bytes:
        return None
    return replace(config, expert_host_memory=own * config.tensor_parallel_size)


def _obstacle(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> str | None:
    """Experts that would stay on the GPU alone must also leave room for what the warm-up will take."""
    try:
        plan = _plan(spec, config, machine)
        if plan.shortage is not None:
            with_estimated_overhead(spec, plan, machine)
    except StartupError as error:
        return str(error)
    return None


def _plan(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> MemoryPlan:
    asked, card = config.expert_offload_limit, machine.card
    config = replace(config, expert_offload_limit=offload_limit(spec, config, machine))
    needs = budget.assess(spec, config, on_gpu=card is not None)
    shortage = None if config.expert_offload_limit == asked else _shortage(needs, config, machine)
    budget.check_pool_memory(needs, config)
    _check_store(needs, config, machine)
    tier = budget.asked_host_tier_bytes(needs, config)
    if card is None:
        available = min(machine.free.available, config.host_memory or machine.free.available)
        pool = budget.cpu_pool_bytes(needs, config, available // machine.ranks)
        _check_ram(needs, config, machine, tier, pool)
    else:
        _check_ram(needs, config, machine, tier, None)
        pool = _gpu_pool_bytes(needs, config, machine, shortage)
        if config.kv_offloading_size is None:
            tier = budget.default_host_tier_bytes(needs, pool, _host_room(needs, config, machine))
    tokens = budget.pass_tokens(needs, config, None if card is None else pool)
    plan = MemoryPlan(config, needs, pool, tier, tokens, shortage)
    if machine.pinnable is not None and plan.pinned_bytes > machine.pinnable:
        raise StartupError(
            f"the settings keep {format_size(plan.pinned_bytes)} in pinned RAM, but CUDA can pin only "
            f"{format_size(machine.pinnable)}: lower --expert-offload-limit or --kv-offloading-size, or "
            f"leave them out; or, {_PIN_REMEDY}"
        )
    return plan


def with_overhead(plan: MemoryPlan, machine: MachineMemory) -> MemoryPlan:
    """The same plan with a smaller pool, once `machine.card.overhead` counts what the largest step takes."""
    shortage = plan.shortage and f"{plan.shortage}, unless --expert-host-memory keeps them on the disk"
    return replace(plan, pool_bytes=_gpu_pool_bytes(plan.needs, plan.config, machine, shortage))


def with_estimated_overhead(spec: ModelSpec, plan: MemoryPlan, machine: MachineMemory) -> MemoryPlan:
    """Likewise, before any warm-up. Without a GPU the plan stays as it is."""
    if machine.card is None:
        return plan
    working = budget.working_bytes(spec, plan.needs, plan.pass_tokens)
    return with_overhead(plan, replace(machine, card=machine.card._replace(overhead=working)))


def offload_limit(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> int | None:
    """The most experts that may leave the device; `None` for all."""
    if machine.card is None or config.expert_offload_limit is not None or config.memory_policy == "resident":
        return config.expert_offload_limit
    needs = budget.assess(spec, config, on_gpu=True)
    if needs.uses_disk:
        return None
    left = _store_room(needs, config, machine)

    def store_bytes(limit: int) -> int:
        return budget.assess(spec, replace(config, expert_offload_limit=limit), on_gpu=True).store_bytes

    own = (
        None
        if needs.store_bytes <= left
        else bisect_right(range(needs.experts.total), left, key=store_bytes) - 1
    )
    return min((limit for limit in (own, machine.most_offloaded) if limit is not None), default=None)


def _store_room(needs: Needs, config: EngineConfig, machine: MachineMemory) -> int:
    others = needs.host_weight_bytes + budget.asked_host_tier_bytes(needs, config)
    return max(_host_room(needs, config, machine) - others, 0)


def _check_store(needs: Needs, config: EngineConfig, machine: MachineMemory) -> None:
    if not needs.uses_disk:
        return
    size, ranks = format_size(needs.store_bytes * config.tensor_parallel_size), config.tensor_parallel_size
    if needs.store_bytes > (needs.store_limit or 0):
        raise StartupError(
            f"--expert-host-memory is {format_size(config.expert_host_memory or 0)}, but RAM must hold two "
            f"layers' experts ({size}): raise it"
        )
    if machine.card is not None and needs.store_bytes > (room := _store_room(needs, config, machine)):
        raise StartupError(
            f"RAM has room for {format_size(room * ranks)} of experts, and as a cache over the disk it would "
            f"hold {size}, of which two layers' are the least: free some, or use a smaller model"
        )


def _host_room(needs: Needs, config: EngineConfig, machine: MachineMemory) -> int:
    """For this rank's weights and host tier."""
    own = needs.host_weight_bytes
    room = (machine.ram_room(config) - own - machine.others_weights) // machine.ranks + own
    room -= READER_BYTES * needs.uses_disk
    return room if machine.pinnable is None else min(room, machine.pinnable)


def _shortage(needs: Needs, config: EngineConfig, machine: MachineMemory) -> str:
    room, experts = max(_host_room(needs, config, machine), 0), needs.experts
    if room == machine.pinnable:
        cause = f"CUDA can pin only {format_size(room)} of RAM ({_PIN_REMEDY})"
    else:
        limit = f"--host-memory ({format_size(config.host_memory)}) and " if config.host_memory else ""
        cause = (
            f"Host RAM has room for {format_size(room)} under {limit}{machine.free.limit_name}, "
            f"leaving {format_size(SYSTEM_RESERVE)} for the system"
        )
    size = format_size(needs.shares.permanent_bytes)
    return f"{cause}. So {experts.permanent} of {experts.total} experts ({size}) must stay on the GPU alone"


def _gpu_pool_bytes(needs: Needs, config: EngineConfig, machine: MachineMemory, shortage: str | None) -> int:
    assert machine.card is not None
    capacity, overhead = machine.card
    try:
        return budget.gpu_pool_bytes(needs, config, overhead, capacity - overhead, needs.dense_bytes)
    except StartupError as error:
        if shortage is None:
            raise
        raise StartupError(f"{error}. {shortage}; with more RAM, or a quantised model, fewer would") from None


def _check_ram(
    needs: Needs, config: EngineConfig, machine: MachineMemory, tier: int, cpu_pool: int | None
) -> None:
    each = needs.store_bytes + tier + budget.HOST_OVERHEAD
    count = sum(needs.store_pages) if needs.uses_disk else needs.experts.offloadable
    what = f"{count} experts ({format_size(needs.store_bytes)})"
    remedy = "keep more experts on the GPU alone with --expert-offload-limit, or use a smaller model"
    if cpu_pool is not None:
        each += needs.dense_bytes + cpu_pool
        what += f", dense weights ({format_size(needs.dense_bytes)}) and the pool ({format_size(cpu_pool)})"
        remedy = "lower --pool-memory, use --memory-policy resident, or use a smaller model"
    if tier:
        what, remedy = f"the host tier ({format_size(tier)}), {what}", f"lower --kv-offloading-size, {remedy}"
    if machine.ranks > 1:
        what = f"{machine.ranks} ranks, each with {what}"
    needed = machine.ranks * each + needs.host_weight_bytes + machine.others_weights
    # What is free leaves out what the processes hold already. A limit on the whole machine does not.
    whole = needed + (machine.process_bytes - machine.ranks * budget.HOST_OVERHEAD if machine.card else 0)
    problem, free = f"not enough host RAM for the server itself and {what}", machine.free
    if config.host_memory is not None and whole > config.host_memory:
        others = f", {remedy}" if each > budget.HOST_OVERHEAD else ""
        raise StartupError(
            f"{problem}: {format_size(whole)} needed, and --host-memory is "
            f"{format_size(config.host_memory)}; raise it{others}"
        )
    if needed > free.available:
        raise StartupError(
            f"{problem}: {format_size(needed)} needed, {format_size(free.available)} available under "
            f"{free.limit_name}; {remedy}"
        )
