"""From a model's name to a runner and a scheduler: load, measure, warm up and fill the pool."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rimuru.checkpoint.quantise import with_quantization
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import ModelSource, Weights
from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.profiles import Profiles
from rimuru.engine.ranks.checks import report_buses, require_same_routers, require_same_settings
from rimuru.engine.ranks.runners import FollowingRunner, LeadingRunner
from rimuru.engine.runner.graphs import batch_sizes
from rimuru.engine.runner.inputs import Shape
from rimuru.engine.runner.loading import load_dense, load_experts
from rimuru.engine.runner.runner import Runner
from rimuru.engine.runner.warmup import SAMPLERS, dummy_run
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.governing import make_governor
from rimuru.engine.sizing.machine_rates import CPU_RATES, measure_rates
from rimuru.engine.sizing.plan import Sizing
from rimuru.errors import StartupError
from rimuru.experts.cache import ExpertCache
from rimuru.experts.lanes.cpu import CpuLane
from rimuru.experts.lanes.rates import PROBE_TOKENS, measure_bus, measure_costs
from rimuru.experts.layout import ExpertLayout
from rimuru.experts.runtime import SLICE_TOKENS, MoEContext
from rimuru.experts.store import HostStore
from rimuru.kernels import native
from rimuru.kernels.backend import Kernels, load_kernels
from rimuru.kernels.cpu import cpu_kernels
from rimuru.kernels.device import CardMemory, choose_device, with_cap_in_bytes
from rimuru.kernels.operands import Counters
from rimuru.kernels.pinned import HostBuffer
from rimuru.kernels.scratch import Scratch
from rimuru.layers.linear import Linear
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.models.decoder import Decoder
from rimuru.pool.storage import Pool
from rimuru.scheduler.policy.costs import CPU_LANE_TOKENS, Rates
from rimuru.scheduler.scheduler import MAX_SHARED_STEP_PAGES, BatchLimits, Scheduler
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


class _InitialLayout(NamedTuple):
    """What a runner needs of rank 0's scheduler to start. The other ranks never run theirs."""

    permanent_pages: list[int]
    initial_slots: list[int]
    max_step_pages: int
    max_running: int

    @classmethod
    def of(cls, scheduler: Scheduler) -> Self:
        return cls(*(getattr(scheduler, name) for name in cls._fields))


def assemble(
    source: ModelSource, config: EngineConfig, resources: ExitStack, ranks: Ranks, recording: bool = False
) -> Assembly:
    try:
        require_same_settings(ranks, source, config)
        return Startup(
            source, with_cap_in_bytes(ranks.own_settings(config)), resources, recording, ranks
        ).assemble()
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory while starting: stop other programs that use it, or lower "
            f"--max-num-batched-tokens. {str(error).partition(' Of the allocated')[0]}"
        ) from error


class Startup:
    """Making one checks that the model fits, and fetches no weights. `resources` gets what must be closed.

    Every rank goes through this at once.
    """

    def __init__(
        self,
        source: ModelSource,
        config: EngineConfig,
        resources: ExitStack,
        recording: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self._source, self._resources = with_quantization(source, config.quantization), resources
        self._ranks = ranks = ranks or Ranks()
        spec = slice_spec(self._source.spec(), ranks.shard.size)
        # Only rank 0 samples. The others load no head, and keep the embedding on the device in its place.
        self._spec = spec = spec if ranks.leads else replace(spec, tied_head=True)
        self._profiles = Profiles(self._source, config, recording)
        self._profile = ranks.first(self._profiles.loaded)
        self._device = choose_device(config.device)
        self._card = ranks.card or (CardMemory(self._device) if self._device.type == "cuda" else None)
        self._sizing = Sizing(spec, config, self._card, ranks)
        self._config = self._sizing.config
        self._needs = needs = self._sizing.needs
        self._layout = ExpertLayout(
            layers=len(spec.expert_layers),
            per_layer=spec.num_experts,
            top_k=spec.top_k,
            page=spec.page_layout(needs.dtype),
        )
        self._lane_threads = self._choose_lane_threads()
        self._pool_bytes = self._sizing.check_fit()
        self._max_rows = budget.pass_tokens(needs, config, self._pool_bytes if self._card else None)
        self._scratch = Scratch(self._device)
        self._counters = torch.zeros(Counters.SIZE, dtype=torch.int64, device=self._device)

    def assemble(self) -> Assembly:
        needs, config = self._needs, self._config
        self._kernels = self._choose_kernels()
        with self._ranks.open_slice(self._source) as weights:
            require_same_routers(self._ranks, self._source, weights)
            self._profiles.check_weights(weights)
            self._load(weights)
            self._ranks.links.gather(None)  # rates are measured with every rank loaded and on its bus
            self._lane = self._start_lane()
            rates = self._measure_rates()
            if self._card is not None:
                self._pool_bytes = self._measure_room(self._card)
                torch.cuda.empty_cache()
            huge_pages = budget.huge_pages(needs, self._pool_bytes)
            limits = BatchLimits(needs.max_model_len, self._max_rows, config.max_num_seqs)
            allocator = Allocator(needs.geometry, huge_pages)
            host_tier = self._host_tier()
            host_pages = len(host_tier) // needs.geometry.huge_bytes
            scheduler = Scheduler(
                allocator,
                needs.experts,
                make_adjuster(config, needs.experts),
                limits,
                recurrent_layers=needs.recurrent_layers,
                prefix_caching=config.enable_prefix_caching,
                host=Allocator(needs.geometry, host_pages) if host_pages else None,
                governor=make_governor(self._spec, needs, config, rates, self._card is not None),
            )
            initial = self._ranks.first(_InitialLayout.of(scheduler))
            runner = self._runner(huge_pages, initial.max_step_pages, host_tier, self._serving_runner)
            self._resources.callback(runner.release_graphs)
            self._fill_pool(runner.cache, initial, weights)
        self._ranks.links.gather(None)  # a collective would time out on a rank that is slow to load
        if self._graphed:
            may_be_complete = len(initial.initial_slots) == needs.experts.offloadable
            runner.capture(self._decode_sizes(initial.max_running), may_be_complete)
        if self._profiles.learns:
            self._profiles.counter = runner.count_uses(whole_prompts=self._profiles.recording)
        logger.info(
            "Pool: %s on %s, holding %d of %d experts when idle, or a request of up to %d tokens",
            format_size(huge_pages * needs.geometry.huge_bytes),
            self._device,
            needs.experts.permanent + scheduler.slot_count,
            needs.experts.total,
            min(scheduler.pool_tokens, needs.max_model_len),
        )
        return Assembly(
            runner,
            scheduler,
            self._lane,
            self._counters,
            self._spec.vocab_size,
            needs.max_model_len,
            self._profiles,
        )

    @property
    def _graphed(self) -> bool:
        return self._card is not None and not self._config.enforce_eager

    @property
    def _serving_runner(self) -> Callable[..., Runner]:
        if self._ranks.peers is None:
            return Runner
        return partial(LeadingRunner if self._ranks.leads else FollowingRunner, self._ranks.links)

    def _decode_sizes(self, max_running: int) -> list[int]:
        return batch_sizes(min(max_running, self._max_rows, self._config.max_num_seqs or self._max_rows))

    def _host_tier(self) -> Tensor:
        size = self._sizing.host_tier_bytes(self._pool_bytes)
        try:
            buffer = self._resources.enter_context(closing(HostBuffer(size)))
            if size and self._card is not None:
                buffer.pin()
        except StartupError as error:
            raise StartupError(f"{error}, or a lower --kv-offloading-size") from error
        return buffer.bytes

    def _choose_lane_threads(self) -> int:
        asked, cores = self._config.cpu_threads, self._ranks.cores
        if asked == 0 or not self._needs.experts.offloadable:
            return 0
        if reason := native.unavailable_reason():
            if asked:
                raise StartupError(f"--cpu-threads is {asked}, but {reason}")
            logger.warning(
                "Experts are multiplied without the C++ kernel, at up to a third of the speed: %s", reason
            )
            return 0
        if asked is None:  # without a GPU the cores are busy with the resident experts
            return max(cores - (_CORES_FOR_SERVING if self._ranks.leads else 1), 0) if self._card else 0
        if asked > cores:
            logger.warning(
                "--cpu-threads is %d, but this process has %d cores: expect it to be slow", asked, cores
            )
        return asked

    def _choose_kernels(self) -> Kernels:
        if self._card is not None:
            return load_kernels("gpu")
        if native.unavailable_reason():
            return load_kernels("reference")
        threads = min(torch.get_num_threads(), self._ranks.cores)
        layout, tokens = self._layout, min(self._max_rows, SLICE_TOKENS)
        workers = native.ExpertWorkers(
            threads, page=layout.page, num_experts=layout.per_layer, top_k=layout.top_k, max_tokens=tokens
        )
        return cpu_kernels(self._resources.enter_context(closing(workers)))

    def _load(self, weights: Weights) -> None:
        needs, spec, layout = self._needs, self._spec, self._layout
        embedding = HostBuffer(needs.host_embedding_bytes) if needs.host_embedding_bytes else None
        dense = load_dense(
            weights, spec, needs.dtype, self._device, embedding.bytes if embedding else None, self._ranks
        )
        self._model = Decoder(spec, dense, needs.max_model_len, Linear(self._kernels, self._scratch))
        self._store = store = HostStore(
            layout, needs.geometry.expert_bytes, needs.experts.offloadable, self._profile
        )
        load_experts(weights, spec, layout, store.experts, store.page, self._ranks)
        for buffer in (embedding, store.buffer) if self._card is not None and store.experts else ():
            if buffer is not None:
                self._resources.enter_context(closing(buffer)).pin()

    def _start_lane(self) -> CpuLane | None:
        if not self._lane_threads:
            return None
        tokens = max(min(self._max_rows, CPU_LANE_TOKENS), PROBE_TOKENS)
        lane = CpuLane(self._layout, self._store, self._lane_threads, tokens, self._kernels, self._counters)
        self._resources.enter_context(closing(lane))
        lane.costs = measure_costs(lane, self._moe_context(huge_pages=1))
        return lane

    def _measure_rates(self) -> Rates:
        if self._card is None:
            return CPU_RATES
        bus = CPU_RATES.bus  # which nothing crosses, if every expert is permanent
        if self._store.experts:
            self._ranks.links.gather(None)  # cards behind one switch share its rate
            bus = measure_bus(self._moe_context(huge_pages=1))
            if self._ranks.peers is not None:
                report_buses(self._ranks, bus)
        slowest_bus = self._ranks.least(round(bus))
        rates = measure_rates(self._device, slowest_bus, self._lane, self._spec.weights_per_expert)
        torch.cuda.empty_cache()
        logger.debug("%s", rates)
        return rates

    def _moe_context(self, huge_pages: int) -> MoEContext:
        pool = Pool(self._needs.geometry, huge_pages, self._device)
        cache = ExpertCache(
            self._layout, self._store, pool, self._needs.experts.floor, self._kernels, self._profile
        )
        return MoEContext(cache, self._kernels, self._scratch, self._counters)

    def _runner(
        self, huge_pages: int, max_pages: int, host_tier: Tensor, kind: Callable[..., Runner]
    ) -> Runner:
        context = self._moe_context(huge_pages)
        return kind(
            self._model,
            context,
            self._lane,
            self._config,
            self._max_rows,
            max_pages,
            host_tier,
            self._ranks.peers,
        )

    def _measure_room(self, card: CardMemory) -> int:
        """The pool's size: what is left after a probe has taken all that serving will take outside it."""
        logger.info("Warming up; the first start also compiles the kernels")
        needs, probe = self._needs, self._runner(1, MAX_SHARED_STEP_PAGES, HostBuffer(0).bytes, Runner)
        sizes = self._decode_sizes(needs.most_requests(self._pool_bytes))
        dummy_run(probe, sizes, self._max_rows)
        torch.cuda.empty_cache()
        self._scratch.reserve_peak()

        try:
            if self._graphed:
                everything = needs.experts.total * needs.geometry.expert_bytes
                probe.capture(sizes, may_be_complete=self._pool_bytes >= everything)
            probe.dummy_run(Shape.decode(sizes[-1]), SAMPLERS)  # torch holds on to the sampler's temporaries
            torch.cuda.synchronize()
            logger.debug("Outside the pool: %d bytes, %d of them scratch", card.used(), self._scratch.nbytes)
            return self._sizing.pool_bytes_left(card)
        finally:
            probe.release_graphs()

    def _fill_pool(self, cache: ExpertCache, initial: _InitialLayout, weights: Weights) -> None:
        permanent = dict(zip(self._store.permanent, initial.permanent_pages, strict=True))
        load_experts(
            weights,
            self._spec,
            self._layout,
            list(permanent),
            lambda e: cache.pool.expert_page(permanent[e]),
            self._ranks,
        )
        cache.fix(list(permanent), list(permanent.values()))
        if initial.initial_slots:
            cache.grant(initial.initial_slots)
            cache.fill_empty(cache.slots)
