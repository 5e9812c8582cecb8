"""What a model needs of each kind of memory, and how large its pool can be. Arithmetic only."""

from dataclasses import dataclass
from functools import cached_property

from rimuru.config import DTYPE_BYTES, EngineConfig
from rimuru.errors import StartupError
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.geometry import PAGE_UNIT, Geometry, StateSize, choose_geometry
from rimuru.memory.shares import ExpertCounts, SlotShares
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import page_classes
from rimuru.scheduler.policy.costs import ROUND_TOKENS, SLICE_TOKENS
from rimuru.utils.units import GIB, MIB, format_size

DESKTOP_HEADROOM = 768 * MIB  # left free on the card when no cap is given
CUDA_BYTES = 740 * MIB  # the context and its libraries, before any step has run
_WARM_UP_BYTES = 410 * MIB  # kernels, graphs and the sampler
GROWTH_MARGIN = 128 * MIB  # for what CUDA loads lazily after the warm-up, and the allocator's rounding
HOST_OVERHEAD = 1 * GIB  # that the process may still take besides weights and pool
LEAST_DISK_RATE = 0.5e9  # bytes a second; a slower disk is used only if that is asked for
_CPU_KV_BYTES = 2 * GIB  # what a default pool on the CPU holds besides all experts
_HOST_TIER_BYTES = 4 * GIB
_MAX_HUGE_PAGES = 1 << 18


@dataclass(frozen=True)
class Needs:
    dtype: str
    geometry: Geometry
    experts: ExpertCounts
    least_experts: int  # that the policy keeps on the device
    dense_bytes: int  # on the device, with the rotary table
    host_embedding_bytes: int  # 0 where the embedding is among the dense weights
    max_model_len: int
    state: StateSize
    store_limit: int | None = None  # bytes
    tower_bytes: int = 0  # in RAM

    @property
    def host_weight_bytes(self) -> int:
        """In RAM besides the experts. Only rank 0 has any."""
        return self.host_embedding_bytes + self.tower_bytes

    @cached_property
    def shares(self) -> SlotShares:
        return SlotShares(self.geometry, self.experts)

    @property
    def most_huge_pages(self) -> int:
        """In the pool or the host tier, whose addresses have 31 bits."""
        return min(_MAX_HUGE_PAGES, (PAGE_UNIT << 31) // self.geometry.huge_bytes)

    @property
    def uses_disk(self) -> bool:
        """Whether the host store holds only some of the experts that may leave the device."""
        return self.store_limit is not None and self.store_limit < self.shares.offloadable_bytes

    @property
    def store_pages(self) -> tuple[int, ...]:
        """By class, if it `uses_disk`."""
        return self.shares.store_pages(self.store_limit or 0)

    @property
    def store_bytes(self) -> int:
        return self.shares.store_bytes(self.store_pages) if self.uses_disk else self.shares.offloadable_bytes

    def disk_share(self, pool_bytes: int) -> float:
        """Of the misses. The curve is fitted to both caches, simulated on recorded routing: docs/disk.md."""
        total = self.shares.total_bytes
        if not self.uses_disk or pool_bytes >= total:
            return 0.0
        return min((1 - self.store_bytes / total) ** 2 / (1 - pool_bytes / total), 1.0)

    @property
    def state_pool_bytes(self) -> int:
        """The huge pages that one request's SSM and conv state take, at its largest."""
        geometry, sizes = self.geometry, (self.geometry.ssm_bytes, self.geometry.conv_bytes)
        return sum(geometry.huge_pages(size, self.state.most) for size in sizes) * geometry.huge_bytes

    @property
    def least_pool_bytes(self) -> int:
        """With one request's state, and one page for its keys and values."""
        experts = self.shares.huge_pages[self.least_experts - self.experts.permanent]
        return (experts + 1) * self.geometry.huge_bytes + self.state_pool_bytes

    def most_requests(self, pool_bytes: int) -> int:
        """No more than this can run at once."""
        return pool_bytes // max(self.geometry.kv_bytes, self.state.pages(1) * self.geometry.ssm_bytes)

    def pool_problem(self) -> str:
        state = f", one request's state ({format_size(self.state_pool_bytes)})" if self.state.most else ""
        return (
            f"the pool needs at least {format_size(self.least_pool_bytes)}, for {self.least_experts} experts "
            f"of {' or '.join(map(format_size, self.geometry.expert_bytes))}{state} and one page of requests"
        )

    def offload_remedy(self) -> str:
        if self.least_experts == self.experts.floor:
            return "use a smaller model"
        return (
            "let more experts leave the device (--memory-policy, --resident-experts, --expert-offload-limit)"
        )


def check_disk(rate: float, where: str) -> None:
    """For a disk that the memory plan has chosen, without --expert-host-memory."""
    if rate < LEAST_DISK_RATE:
        raise StartupError(
            f"RAM cannot hold the experts, and {where} reads only {rate / 1e9:.2f} GB/s, where "
            f"{LEAST_DISK_RATE / 1e9:g} is the least worth serving from: move the model to an SSD, give "
            "--repack-dir a folder on one, or give --expert-host-memory to start anyway"
        )


def assess(spec: ModelSpec, config: EngineConfig, on_gpu: bool) -> Needs:
    if (config.max_model_len or 0) > spec.max_positions:
        raise StartupError(
            f"--max-model-len is {config.max_model_len}, but the model has {spec.max_positions} positions: "
            "use that many or fewer"
        )
    if config.device_memory is not None and not on_gpu:
        raise StartupError(
            "--device-memory caps a GPU's memory, and this engine runs on the CPU: use --pool-memory"
        )
    dtype = config.dtype_for(spec.dtype)
    limit = 0 if config.memory_policy == "resident" else config.expert_offload_limit
    layouts = spec.page_layouts(dtype)
    classes = page_classes(layouts)
    experts = ExpertCounts.of([classes.index(page) for page in layouts], spec.num_experts, limit)
    sizes = [(page.nbytes, layouts.count(page) * spec.num_experts) for page in classes]
    # A step reads one row of the embedding for each token, which the bus does as well as the card.
    dense = spec.dense_bytes(dtype)
    host_embedding = dense["embedding"] if on_gpu and experts.offloadable and not spec.tied_head else 0
    max_model_len = config.max_model_len or spec.max_positions
    caches = spec.caches(dtype, config.kv_cache_dtype)
    rotary_table = 4 * max_model_len * spec.rotary_values
    return Needs(
        dtype=dtype,
        geometry=choose_geometry(
            sizes, caches.token_bytes, caches.ssm_bytes, caches.conv_bytes, caches.entry_tokens
        ),
        experts=experts,
        least_experts=experts.permanent + make_adjuster(config, experts).least_slots,
        dense_bytes=sum(dense.values()) + rotary_table - host_embedding,
        host_embedding_bytes=host_embedding,
        max_model_len=max_model_len,
        state=caches.state_size,
        tower_bytes=0
        if spec.tower is None or config.language_model_only
        else sum(spec.tower.stage_bytes(dtype)),
        store_limit=config.expert_host_memory and config.expert_host_memory // config.tensor_parallel_size,
    )


def pass_tokens(needs: Needs, config: EngineConfig, gpu_pool_bytes: int | None) -> int:
    """The most tokens in a step. Activations grow with it, so it follows the room on the GPU, if any.

    Large passes are for streaming. Where every expert fits, they may take only from what those leave.
    """
    if config.max_num_batched_tokens is not None:
        return config.max_num_batched_tokens
    if gpu_pool_bytes is None:
        return 2048
    room = gpu_pool_bytes - needs.shares.total_bytes
    if room < 2 * GIB:
        room = gpu_pool_bytes - needs.shares.permanent_bytes
    return 16384 if room >= 16 * GIB else 8192 if room >= 8 * GIB else 4096 if room >= 2 * GIB else 2048


def working_bytes(spec: ModelSpec, needs: Needs, tokens: int) -> int:
    """An estimate of what the warm-up will find on the GPU, besides dense weights and the pool."""
    return CUDA_BYTES + _WARM_UP_BYTES + _activation_values(spec, tokens) * DTYPE_BYTES[needs.dtype]


def _activation_values(spec: ModelSpec, tokens: int) -> int:
    """Of the largest pass. Blocks reuse one scratch, so only the largest counts. The multiples are fitted."""

    def widest(*inputs: str) -> int:
        return max((shape[0] for name, shape in shapes.items() if name.endswith(inputs)), default=0)

    shapes = spec.dense_shapes()
    dense = widest(".qkv", ".query_up", ".mlp_gate_up") * 3 * tokens // 2
    recurrent = widest(".recurrent_in") * (3 * tokens // 2 + 4 * min(tokens, ROUND_TOKENS))
    experts = min(tokens, SLICE_TOKENS) * spec.top_k * (spec.expert_hidden + spec.expert_width)
    return tokens * (2 + spec.residual.streams) * spec.hidden_size + max(dense, recurrent, experts)


def huge_pages(needs: Needs, pool_bytes: int) -> int:
    return min(pool_bytes // needs.geometry.huge_bytes, needs.most_huge_pages)


def check_pool_memory(needs: Needs, config: EngineConfig) -> None:
    if config.pool_memory is None:
        return
    if config.pool_memory < needs.least_pool_bytes:
        raise StartupError(
            f"--pool-memory is {format_size(config.pool_memory)}, but {needs.pool_problem()}: "
            f"raise it, or {needs.offload_remedy()}"
        )
    if config.pool_memory > (most := needs.most_huge_pages * needs.geometry.huge_bytes):
        raise StartupError(
            f"--pool-memory is {format_size(config.pool_memory)}, but a pool has at most "
            f"{needs.most_huge_pages} pages, which for this model is {format_size(most)}: lower it"
        )


def gpu_pool_bytes(needs: Needs, config: EngineConfig, used: int, free: int, coming: int) -> int:
    """The pool's size if the process holds `used`, the card has `free`, and `coming` is yet to be taken."""
    if config.device_memory is None:
        headroom = DESKTOP_HEADROOM if config.pool_memory is None else 0
        cap, remedy = used + free - headroom, "free some GPU memory"
        source = f"the card can give {format_size(cap)}"
    elif config.device_memory > used + free:
        raise StartupError(
            f"--device-memory is {format_size(config.device_memory)}, but the card can give this process "
            f"{format_size(used + free)}: lower it, leave it out, or free some GPU memory"
        )
    else:
        cap, remedy = config.device_memory, "raise --device-memory"
        source = f"--device-memory allows {format_size(cap)}"
    outside = used + coming + GROWTH_MARGIN
    if config.pool_memory is None:
        wanted, problem, other_remedy = needs.least_pool_bytes, needs.pool_problem(), needs.offload_remedy()
    else:
        wanted, other_remedy = config.pool_memory, "lower --pool-memory"
        problem = f"--pool-memory asks for {format_size(wanted)}"
    if outside + wanted > cap:
        raise StartupError(
            f"not enough GPU memory: {format_size(outside + wanted)} needed, and {source}. Dense weights "
            f"({format_size(needs.dense_bytes)}), CUDA and activations take {format_size(outside)}, and "
            f"{problem}; {remedy}, or {other_remedy}"
        )
    return config.pool_memory or cap - outside


def cpu_pool_bytes(needs: Needs, config: EngineConfig, available: int) -> int:
    """By default every expert and some requests, but no more than half of the RAM that would be left."""
    left = available - needs.dense_bytes - needs.tower_bytes - needs.store_bytes - HOST_OVERHEAD
    ample = needs.shares.total_bytes + _CPU_KV_BYTES
    least = needs.least_pool_bytes + min(_CPU_KV_BYTES // 8, max(left - needs.least_pool_bytes, 0))
    return config.pool_memory or max(min(ample, left // 2), least)


def asked_host_tier_bytes(needs: Needs, config: EngineConfig) -> int:
    """What --kv-offloading-size comes to in whole huge pages; 0 if it is not given."""
    if not (asked := config.kv_offloading_size):
        return 0
    page = needs.geometry.huge_bytes
    most = needs.most_huge_pages * page
    if not page <= asked * GIB <= most:
        raise StartupError(
            f"--kv-offloading-size is {asked:g} GiB, but this model's host tier holds from "
            f"{format_size(page)} to {format_size(most)}: use a size in that range, or 0 for no tier"
        )
    return int(asked * GIB) // page * page


def default_host_tier_bytes(needs: Needs, pool_bytes: int, host_room: int) -> int:
    """On a GPU. The weights come first in `host_room`, and the tier takes half of what they leave."""
    left = max(host_room - needs.store_bytes - needs.host_weight_bytes, 0)
    size = min(_HOST_TIER_BYTES, 2 * pool_bytes, left // 2)
    return huge_pages(needs, size) * needs.geometry.huge_bytes
