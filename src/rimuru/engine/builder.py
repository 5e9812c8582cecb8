"""From a model's name to a runner and a scheduler: load, measure, warm up and fill the pool."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import ModelSource, Weights
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.disk_tier import attach_disk, report_cost
from rimuru.engine.profiles import Profiles
from rimuru.engine.ranks.checks import report_buses, require_same_routers, require_same_settings
from rimuru.engine.ranks.runners import FollowingRunner, LeadingRunner
from rimuru.engine.runner.graphs import batch_sizes
from rimuru.engine.runner.inputs import Shape
from rimuru.engine.runner.loading import load_dense, load_experts, load_store, open_tables, place_dense
from rimuru.engine.runner.runner import Runner
from rimuru.engine.runner.warmup import SAMPLERS, dummy_run
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.budget import Needs
from rimuru.engine.sizing.governing import make_governor, with_disk
from rimuru.engine.sizing.machine_rates import CPU_RATES, measure_rates
from rimuru.engine.sizing.plan import MemoryPlan
from rimuru.engine.sizing.reserve import Reservation, own_head_obstacle, reserve
from rimuru.engine.sleep import DeviceSleep, DeviceWeights
from rimuru.engine.speculation import check_speculation, make_speculator, settle_head
from rimuru.engine.vision import attach_tower
from rimuru.errors import StartupError
from rimuru.experts.cache import ExpertCache
from rimuru.experts.disk.cache import DiskCache
from rimuru.experts.disk.store import DiskStore
from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.lanes.rates import PROBE_TOKENS, measure_bus, measure_costs
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.profiles.profile import Profile
from rimuru.experts.runtime import SLICE_TOKENS, MoEContext
from rimuru.experts.store import HostStore
from rimuru.images import ImageLimits
from rimuru.kernels import native
from rimuru.kernels.backend import Kernels, load_kernels
from rimuru.kernels.cpu import bound_product_caches, cpu_kernels
from rimuru.kernels.device import CardMemory, choose_device, with_cap_in_bytes
from rimuru.kernels.device_memory import DeviceMemory, ReleasableMemory
from rimuru.kernels.matrices import Dense
from rimuru.kernels.operands import Counters
from rimuru.kernels.pinned import HostBuffer
from rimuru.kernels.scratch import Scratch
from rimuru.layers.linear import Linear
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator, Slot
from rimuru.models.decoder import Decoder
from rimuru.models.spec import ModelSpec
from rimuru.pool.storage import Pool
from rimuru.scheduler.plan import verified_rows
from rimuru.scheduler.policy.costs import CPU_LANE_TOKENS, Rates
from rimuru.scheduler.policy.governor import Governor
from rimuru.scheduler.scheduler import MAX_SHARED_STEP_PAGES, BatchLimits, Scheduler
from rimuru.utils.progress import Stage, announce
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)

_CORES_FOR_SERVING = 2  # the engine's loop and the HTTP front end


@dataclass(frozen=True)
class Assembly:
    runner: Runner
    scheduler: Scheduler
    cpu_lane: CpuLane | None
    counters: Tensor
    vocab_size: int
    max_model_len: int
    profiles: Profiles
    sleep: DeviceSleep | None
    images: ImageLimits | None


class _InitialLayout(NamedTuple):
    """What a runner needs of rank 0's scheduler to start. The other ranks never run theirs."""

    permanent_pages: list[Slot]
    initial_slots: list[Slot]
    max_step_pages: int
    max_running: int

    @classmethod
    def of(cls, scheduler: Scheduler) -> Self:
        return cls(*(getattr(scheduler, name) for name in cls._fields))


@dataclass(frozen=True)
class _Parts:
    """What the warm-up's runner and the serving one share."""

    config: EngineConfig
    needs: Needs
    max_rows: int
    ranks: Ranks
    memory: DeviceMemory
    dense: dict[str, Dense]
    model: Decoder
    layout: ExpertLayout
    store: HostStore
    profile: Profile | None
    kernels: Kernels
    scratch: Scratch
    counters: Tensor
    lane: CpuLane | None = None

    def moe_context(self, huge_pages: int) -> MoEContext:
        pool = Pool(self.needs.geometry, huge_pages, self.memory)
        kind = DiskCache if self.needs.uses_disk else ExpertCache
        cache = kind(self.layout, self.store, pool, self.kernels, self.profile)
        return MoEContext(cache, self.kernels, self.scratch, self.counters)

    def runner(self, kind: Callable[..., Runner], huge_pages: int, max_pages: int, tier: Tensor) -> Runner:
        context = self.moe_context(huge_pages)
        return kind(
            self.model, context, self.lane, self.config, self.max_rows, max_pages, tier, self.ranks.peers
        )

    def for_probes(self) -> Self:
        """Their pools are gone once nothing refers to them."""
        return replace(self, memory=DeviceMemory(self.memory.device))

    def decode_sizes(self, max_running: int) -> list[int]:
        """No step with drafts may be padded beyond the rows that can be verified."""
        sizes = batch_sizes(min(max_running, self.config.max_num_seqs or max_running), self.max_rows)
        return sorted({*sizes, min(verified_rows(self.max_rows), sizes[-1])})


def assemble(
    source: ModelSource,
    config: EngineConfig,
    resources: ExitStack,
    ranks: Ranks,
    recording: bool = False,
    on_load: Callable[[ModelSpec], None] = lambda spec: None,
) -> Assembly:
    """Every rank calls this at once. `resources` gets what must be closed.

    `on_load` is told what will be loaded, before any memory is taken for it.
    """
    try:
        require_same_settings(ranks, source, config)
        check_speculation(source, config)
        config = with_cap_in_bytes(ranks.own_settings(config))
        return _assemble(source, config, resources, ranks, recording, on_load)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory while starting: stop other programs that use it, or lower "
            f"--max-num-batched-tokens. {str(error).partition(' Of the allocated')[0]}"
        ) from error


def _as_held(spec: ModelSpec, config: EngineConfig, ranks: Ranks) -> ModelSpec:
    """Of a slice. Only rank 0 samples; the others keep the embedding on the device in the head's place."""
    if not ranks.leads:
        spec = replace(spec, tied_head=True, tower=None)
    return replace(spec, vision=None, tower=None) if config.language_model_only else spec


def _assemble(
    source: ModelSource,
    config: EngineConfig,
    resources: ExitStack,
    ranks: Ranks,
    recording: bool,
    on_load: Callable[[ModelSpec], None],
) -> Assembly:
    device = choose_device(config.device)
    card = ranks.card or (CardMemory(device) if device.type == "cuda" else None)

    def head_obstacle(drafting: ModelSpec, plain: ModelSpec) -> str | None:
        drafting, plain = _as_held(drafting, config, ranks), _as_held(plain, config, ranks)
        return own_head_obstacle(drafting, plain, config, card, ranks)

    source, config = settle_head(source, config, head_obstacle, ranks.links.gather, logs=ranks.leads)
    spec = _as_held(slice_spec(source.spec(), ranks.shard.size), config, ranks)
    profiles = Profiles(source, config, recording)
    profile = ranks.first(profiles.initial(), Profile | None)
    on_load(spec)
    pins = resources.enter_context(ExitStack())
    reserve_host = partial(reserve, spec, config, card, ranks, partial(_make_store, profile), pins)
    host = reserve_host()
    _require_cpu_kernel(config, host.plan.needs)
    if spec.ngram_blocks and (reason := native.unavailable_reason()):
        raise StartupError(f"the n-gram table of {source.name} is read by C++ threads, but {reason}")
    if host.plan.needs.uses_disk and (reason := native.unavailable_reason()):
        raise StartupError(f"RAM cannot hold the experts, and they cannot be read from the disk: {reason}")
    # Whatever can be refused without the weights has been by now.
    with ExitStack() as loading:
        weights = loading.enter_context(ranks.open_slice(source))
        require_same_routers(ranks, source, weights)
        profiles.check_weights(weights)
        plain_layers: set[int] = set()
        while not host.plan.needs.uses_disk and (wild := load_store(weights, host.spec, host.store, ranks)):
            logger.info("Too many outliers to pack layers %s: loading again with those plain", sorted(wild))
            plain_layers |= wild
            pins.close()
            del host  # its RAM must be free before the next plan
            host = reserve_host(plain_layers)
        asked, config, needs, pool_bytes = config, host.plan.config, host.plan.needs, host.plan.pool_bytes
        spec, disk = host.spec, host.store if isinstance(host.store, DiskStore) else None
        _report_packing(spec, needs)
        lane_threads = _lane_threads(config, needs, ranks, on_gpu=card is not None)
        if disk is not None:
            resources.enter_context(loading.pop_all())  # it reads the weights for as long as it serves
            attach_disk(disk, weights, source.name, spec, asked, device, ranks, resources)
        elif config.repack_dir is not None:
            logger.info("No expert stays on the disk, so nothing is written to --repack-dir")
        parts = _load(weights, spec, host, profile, device, ranks, resources)
        ranks.links.gather(None)  # rates are measured with every rank loaded and on its bus
        if lane_threads:
            parts = replace(parts, lane=_start_lane(parts, lane_threads, resources))
        rates = CPU_RATES
        if card is not None:
            rates = _measure_rates(parts)
            pool_bytes = _warm_up(parts, host, card)
            torch.cuda.empty_cache()
        huge_pages = budget.huge_pages(needs, pool_bytes)
        if disk is not None:
            rates = with_disk(rates, needs, pool_bytes, disk.rate)
        governor = make_governor(spec, needs, config, rates, on_gpu=card is not None)
        allocator = Allocator(needs.geometry, huge_pages)
        scheduler = _make_scheduler(spec, host.plan, allocator, governor)
        initial = ranks.first(_InitialLayout.of(scheduler))
        runner = parts.runner(_serving_runner(ranks), huge_pages, initial.max_step_pages, host.tier.bytes)
        resources.callback(runner.release_graphs)
        images = attach_tower(source, spec, host.plan, host.tower.bytes, parts.kernels, parts.scratch, runner)
        permanent = _fill_pool(parts, runner.cache, initial, weights)
    ranks.links.gather(None)  # a collective would time out on a rank that is slow to load
    if card is not None and not config.enforce_eager:
        may_be_complete = len(initial.initial_slots) == needs.experts.offloadable
        announce(Stage("Capturing CUDA graphs"))
        runner.capture(parts.decode_sizes(initial.max_running), may_be_complete)
    if profiles.learns:
        profiles.counter = runner.count_uses(whole_prompts=profiles.recording)
    logger.info(
        "Pool: %s on %s, holding %d of %d experts when idle, or a request of up to %d tokens",
        format_size(huge_pages * needs.geometry.huge_bytes),
        device,
        needs.experts.permanent + scheduler.slot_count,
        needs.experts.total,
        min(scheduler.pool_tokens, needs.max_model_len),
    )
    if disk is not None and ranks.leads:
        report_cost(host.plan, governor.forecast, scheduler.slot_count, on_gpu=card is not None)
    sleep = None
    if isinstance(memory := parts.memory, ReleasableMemory):
        ram = math.inf if card is None else host.machine.ram_room(config) - host.plan.pinned_bytes
        on_device = _device_weights(source, parts, memory, permanent)
        sleep = DeviceSleep(memory, on_device, runner.cache, allocator, card, ram)
    return Assembly(
        runner,
        scheduler,
        parts.lane,
        parts.counters,
        spec.vocab_size,
        needs.max_model_len,
        profiles,
        sleep,
        images,
    )


def _expert_layout(spec: ModelSpec, needs: Needs) -> ExpertLayout:
    pages, drafts = spec.page_layouts(needs.dtype), int(spec.own_layers in spec.moe_blocks)
    return ExpertLayout(pages=pages, per_layer=spec.num_experts, top_k=spec.top_k, draft_layers=drafts)


def _make_store(profile: Profile | None, spec: ModelSpec, needs: Needs) -> HostStore:
    layout, offloadable = _expert_layout(spec, needs), needs.experts.offloadable
    if needs.uses_disk:
        return DiskStore(layout, offloadable, needs.store_pages, profile)
    return HostStore(layout, offloadable, profile)


def _report_packing(spec: ModelSpec, needs: Needs) -> None:
    if packed := sum(any(format.lossless for format in formats) for formats in spec.expert_formats):
        size = format_size(needs.shares.total_bytes)
        logger.info(
            "Experts: %s, with %d of %d layers packed losslessly", size, packed, len(spec.expert_layers)
        )


def _require_cpu_kernel(config: EngineConfig, needs: Needs) -> None:
    if config.cpu_threads and needs.experts.offloadable and (reason := native.unavailable_reason()):
        raise StartupError(f"--cpu-threads is {config.cpu_threads}, but {reason}")


def _lane_threads(config: EngineConfig, needs: Needs, ranks: Ranks, on_gpu: bool) -> int:
    asked, cores = config.cpu_threads, ranks.cores
    if asked == 0 or not needs.experts.offloadable:
        return 0
    if reason := native.unavailable_reason():
        logger.warning(
            "Experts are multiplied without the C++ kernel, at up to a third of the speed: %s", reason
        )
        return 0
    if asked is None:  # without a GPU the cores are busy with the resident experts
        others = (_CORES_FOR_SERVING if ranks.leads else 1) + needs.uses_disk  # whose mailbox is polled too
        return max(cores - others, 0) if on_gpu else 0
    if asked > cores:
        logger.warning(
            "--cpu-threads is %d, but this process has %d cores: expect it to be slow", asked, cores
        )
    return asked


def _choose_kernels(
    device: torch.device, layout: ExpertLayout, max_rows: int, ranks: Ranks, resources: ExitStack
) -> Kernels:
    if device.type == "cuda":
        return load_kernels("gpu")
    bound_product_caches()
    if native.unavailable_reason():
        return load_kernels("reference")
    if not layout.total:
        return cpu_kernels(None)
    threads, tokens = min(torch.get_num_threads(), ranks.cores), min(max_rows, SLICE_TOKENS)
    workers = native.ExpertWorkers(
        threads, pages=layout.classes, num_experts=layout.per_layer, top_k=layout.top_k, max_tokens=tokens
    )
    return cpu_kernels(resources.enter_context(closing(workers)))


def _load(
    weights: Weights,
    spec: ModelSpec,
    host: Reservation,
    profile: Profile | None,
    device: torch.device,
    ranks: Ranks,
    resources: ExitStack,
) -> _Parts:
    """The dense weights. The store is full by now, and permanent experts go straight into the pool."""
    plan, needs, store = host.plan, host.plan.needs, host.store
    layout, scratch = _expert_layout(spec, needs), Scratch(device)
    kernels = _choose_kernels(device, layout, plan.pass_tokens, ranks, resources)
    embedding = host.embedding.bytes if needs.host_embedding_bytes else None
    memory = DeviceMemory(device)
    if plan.config.enable_sleep_mode:
        memory = resources.enter_context(closing(ReleasableMemory(device)))
    dense = place_dense(weights, spec, needs.dtype, memory, embedding)
    load_dense(weights, spec, dense, ranks)
    tables = open_tables(weights, spec, plan.pass_tokens, needs.dtype, device, resources)
    model = Decoder(spec, dense, needs.max_model_len, Linear(kernels, scratch), memory, tables)
    counters = torch.zeros(Counters.SIZE, dtype=torch.int64, device=device)
    return _Parts(
        plan.config,
        needs,
        plan.pass_tokens,
        ranks,
        memory,
        dense,
        model,
        layout,
        store,
        profile,
        kernels,
        scratch,
        counters,
    )


def _start_lane(parts: _Parts, threads: int, resources: ExitStack) -> CpuLane:
    tokens = max(min(parts.max_rows, CPU_LANE_TOKENS), PROBE_TOKENS)
    lane = CpuLane(parts.layout, parts.store, threads, tokens, parts.kernels, parts.counters)
    resources.enter_context(closing(lane))
    lane.costs = measure_costs(lane, parts.for_probes().moe_context(huge_pages=1))
    return lane


def _measure_rates(parts: _Parts) -> Rates:
    ranks, bus = parts.ranks, CPU_RATES.bus  # which nothing crosses, if every expert is permanent
    if parts.store.experts:
        ranks.links.gather(None)  # cards behind one switch share its rate
        bus = measure_bus(parts.for_probes().moe_context(huge_pages=1))
        if ranks.peers is not None:
            report_buses(ranks, bus)
    slowest_bus = ranks.least(round(bus))
    rates = measure_rates(parts.counters.device, slowest_bus, parts.lane, parts.model.spec.weights_per_expert)
    torch.cuda.empty_cache()
    logger.debug("%s", rates)
    return rates


def _warm_up(parts: _Parts, host: Reservation, card: CardMemory) -> int:
    """The pool's size: what is left after a probe has taken all that serving will take outside it."""
    logger.info("Warming up; the first start also compiles the kernels")
    announce(Stage("Warming up and compiling kernels"))
    needs, most = parts.needs, host.plan.pool_bytes
    probe = parts.for_probes().runner(Runner, 1, MAX_SHARED_STEP_PAGES, HostBuffer(0).bytes)
    sizes = parts.decode_sizes(needs.most_requests(most))
    dummy_run(probe, sizes, parts.max_rows)
    torch.cuda.empty_cache()
    parts.scratch.reserve_peak(parts.memory)
    try:
        if not parts.config.enforce_eager:
            probe.capture(sizes, may_be_complete=most >= needs.shares.total_bytes)
        probe.dummy_run(Shape.decode(sizes[-1]), SAMPLERS)  # torch holds on to the sampler's temporaries
        torch.cuda.synchronize()
        logger.debug("Outside the pool: %d bytes, %d of them scratch", card.used(), parts.scratch.nbytes)
        return host.pool_bytes_left(card, parts.ranks)
    finally:
        probe.release_graphs()


def _make_scheduler(spec: ModelSpec, plan: MemoryPlan, allocator: Allocator, governor: Governor) -> Scheduler:
    needs, config = plan.needs, plan.config
    host_pages = plan.tier_bytes // needs.geometry.huge_bytes
    return Scheduler(
        allocator,
        needs.experts,
        make_adjuster(config, needs.experts),
        BatchLimits(needs.max_model_len, plan.pass_tokens, config.max_num_seqs),
        state=needs.state,
        prefix_caching=config.enable_prefix_caching,
        host=Allocator(needs.geometry, host_pages) if host_pages else None,
        governor=governor,
        speculator=make_speculator(spec, config, governor.forecast, plan.pass_tokens),
    )


def _serving_runner(ranks: Ranks) -> Callable[..., Runner]:
    if ranks.peers is None:
        return Runner
    return partial(LeadingRunner if ranks.leads else FollowingRunner, ranks.links)


def _fill_pool(
    parts: _Parts, cache: ExpertCache, initial: _InitialLayout, weights: Weights
) -> dict[int, Tensor]:
    """Returns the pages of the permanent experts."""
    pages = cache.fix(initial.permanent_pages)
    load_experts(weights, parts.model.spec, parts.layout, list(pages), pages.__getitem__, parts.ranks)
    if initial.initial_slots:
        cache.grant(initial.initial_slots)
        cache.fill_empty()
    return pages


def _device_weights(
    source: ModelSource, parts: _Parts, memory: ReleasableMemory, permanent: dict[int, Tensor]
) -> DeviceWeights:
    spec, layout, ranks, dense = parts.model.spec, parts.layout, parts.ranks, dict(parts.dense)
    if parts.needs.host_embedding_bytes:
        del dense["embedding"]
    (block,) = memory.taken["dense weights"]
    return DeviceWeights(
        source,
        block,
        permanent,
        lambda weights: load_dense(weights, spec, dense, ranks),
        lambda weights, experts: load_experts(weights, spec, layout, experts, permanent.__getitem__, ranks),
    )
