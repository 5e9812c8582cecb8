"""`--expert-packing`: whether experts are packed, and into what. Arithmetic only, for server and planner."""

from collections.abc import Container
from dataclasses import replace

from rimuru.blocks.moe import MoEBlock
from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.machine import MachineMemory
from rimuru.engine.sizing.plan import MemoryPlan, plan_memory
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.quant.codecs import PACKING
from rimuru.quant.formats import ExpertFormats


def packs(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> bool:
    """`spec` is the rank's slice, as it is stored."""
    if config.expert_packing == "off":
        return False
    packed = with_packing(spec, config)
    if packed.expert_formats == spec.expert_formats:
        obstacle = _why_no_gain(spec, config)
    elif config.expert_packing == "auto" and (machine.card is None or _all_resident(spec, config, machine)):
        return False
    elif uses_disk(packed, config, machine):  # whose pages are read as the files hold them
        obstacle = "experts that stay on the disk are not packed, and RAM is not to hold them all"
    else:
        return True
    if config.expert_packing == "on":
        raise StartupError(f"--expert-packing is on, but {obstacle}: leave the flag out")
    return False


def with_packing(spec: ModelSpec, config: EngineConfig, plain_layers: Container[int] = ()) -> ModelSpec:
    """Every matrix that gains by it is packed, but for those of `plain_layers`."""

    def packed(number: int, block: MoEBlock) -> MoEBlock:
        page = block.page_layout(spec.hidden_size, config.dtype_for(spec.dtype))
        formats = ExpertFormats(PACKING(page.gate_up), PACKING(page.down))
        return block if number in plain_layers else replace(block, formats=formats)

    return spec.with_blocks(MoEBlock, packed)


def fits_in_ram(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> bool:
    return (plan := _plan(spec, config, machine)) is not None and not plan.needs.uses_disk


def uses_disk(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> bool:
    return (plan := _plan(spec, config, machine)) is not None and plan.needs.uses_disk


def _plan(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> MemoryPlan | None:
    try:
        return plan_memory(spec, config, machine)
    except StartupError:
        return None


def _all_resident(spec: ModelSpec, config: EngineConfig, machine: MachineMemory) -> bool:
    if (plan := _plan(spec, config, machine)) is None:  # packed ones may fit, and if not, their plan says why
        return False
    needs = plan.needs
    activations = budget.working_bytes(spec, needs, plan.pass_tokens) - budget.CUDA_BYTES
    pool = plan.pool_bytes - (0 if config.pool_memory else activations)
    wanted = needs.shares.huge_pages[-1] * needs.geometry.huge_bytes + needs.state_pool_bytes
    return wanted < pool and (config.resident_experts or needs.experts.total) >= needs.experts.total


def _why_no_gain(spec: ModelSpec, config: EngineConfig) -> str:
    if not spec.expert_layers:
        return "the model has no routed experts"
    if all(format.quantised for formats in spec.expert_formats for format in formats):
        return f"the experts are quantised ({spec.expert_formats[0]}), and so smaller already"
    if (dtype := config.dtype_for(spec.dtype)) != "bfloat16":
        return f"it packs only bfloat16, and the experts are in {dtype}"
    return f"experts of {spec.expert_hidden} by {spec.expert_width} would be no smaller"
