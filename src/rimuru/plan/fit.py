"""Sizes the pool as the server's start does, with an estimate in place of its warm-up."""

from dataclasses import dataclass

from rimuru.checkpoint.shards import slice_spec
from rimuru.config import DTYPE_BYTES, EngineConfig
from rimuru.engine.sizing import budget, host_budget
from rimuru.engine.sizing.budget import Needs
from rimuru.errors import StartupError
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.models.spec import ModelSpec
from rimuru.plan.machines import Card
from rimuru.scheduler.cache_manager import trusted_prefix_bytes
from rimuru.scheduler.policy.costs import SLICE_TOKENS
from rimuru.scheduler.slots import ExpertSlots
from rimuru.utils.units import GIB, MIB, format_size

_CUDA_BYTES = 740 * MIB  # the context, kernels, graphs and the sampler
_AMPLE_RAM = 1 << 60
_BESIDES_WEIGHTS = host_budget.SYSTEM_RESERVE + host_budget.PROCESS_BYTES


@dataclass(frozen=True)
class Fit:
    """Of rank 0, which holds a little more than the others."""

    spec: ModelSpec  # of its slice
    config: EngineConfig  # with any limit that short RAM sets
    needs: Needs
    slots: ExpertSlots
    pool_bytes: int
    working_bytes: int  # on the GPU, besides dense weights and the pool
    tier_bytes: int
    pass_tokens: int

    @property
    def host_bytes(self) -> int:
        """Of all the ranks."""
        processes = host_budget.PROCESS_BYTES + (self.ranks - 1) * host_budget.RANK_BYTES
        each = self.needs.store_bytes + self.tier_bytes
        return self.ranks * each + self.needs.host_embedding_bytes + processes

    @property
    def ranks(self) -> int:
        return self.config.tensor_parallel_size

    @property
    def pool_tokens(self) -> int:
        return self.slots.max_kv_pages * self.needs.geometry.kv_tokens

    @property
    def longest_context(self) -> int:
        return min(self.pool_tokens, self.needs.max_model_len)

    def holds(self, requests: int, tokens_each: int) -> bool:
        return self._room(requests, tokens_each) >= self.slots.least

    def slots_beside(self, requests: int, tokens_each: int) -> int:
        """Once cached prefixes have the share that a busy server first trusts them with."""
        prefixes = trusted_prefix_bytes(self.pool_bytes, self.tier_bytes) // self.needs.geometry.expert_bytes
        return max(min(self._room(requests, tokens_each) - prefixes, self.slots.most), self.slots.least)

    def expert_pages_taken(self, tokens: int) -> float:
        """By one request."""
        geometry = self.needs.geometry
        state = self.needs.recurrent_layers * (geometry.ssm_bytes + geometry.conv_bytes)
        return (-(-tokens // geometry.kv_tokens) * geometry.kv_bytes + state) / geometry.expert_bytes

    def _room(self, requests: int, tokens_each: int) -> int:
        return self.slots.room(requests * -(-tokens_each // self.needs.geometry.kv_tokens), requests)


def fit(whole: ModelSpec, config: EngineConfig, card: Card) -> Fit:
    """Raises the `StartupError` that the server would. The machine that runs this plays no part."""
    ranks = config.tensor_parallel_size
    spec = slice_spec(whole, ranks)
    embedding = budget.assess(spec, config, on_gpu=True).host_embedding_bytes
    machine_room = (config.host_memory or _AMPLE_RAM) - _BESIDES_WEIGHTS
    host_room = host_budget.rank_room(machine_room, ranks, embedding) + embedding
    limited = host_budget.limit_offloading(spec, config, host_room)
    needs = budget.assess(spec, limited, on_gpu=True)
    host = ranks * (needs.store_bytes + budget.HOST_OVERHEAD) + needs.host_embedding_bytes
    host_budget.require_within_limit(host, config, "the server", "or use a smaller model")
    card_bytes = card.usable_bytes or config.device_memory or GIB

    def pool_beside(working: int) -> int:
        try:
            return budget.gpu_pool_bytes(needs, limited, working, card_bytes - working, needs.dense_bytes)
        except StartupError as error:
            if limited == config:
                raise
            cause = (
                f"With --host-memory at {format_size(config.host_memory or 0)}, "
                f"{needs.experts.permanent} of {needs.experts.total} experts must stay on the GPU alone"
            )
            raise host_budget.blame_ram(error, cause) from None

    pass_tokens = budget.pass_tokens(needs, config, pool_beside(_CUDA_BYTES))
    working = _CUDA_BYTES + _activation_values(spec, pass_tokens) * DTYPE_BYTES[needs.dtype]
    allocator = Allocator(needs.geometry, budget.huge_pages(needs, pool_beside(working)))
    slots = ExpertSlots(
        allocator, needs.experts, make_adjuster(limited, needs.experts), needs.recurrent_layers
    )
    tier = budget.default_host_tier_bytes(needs, allocator.total_bytes, host_room)
    working += budget.GROWTH_MARGIN
    return Fit(spec, limited, needs, slots, allocator.total_bytes, working, tier, pass_tokens)


def _activation_values(spec: ModelSpec, tokens: int) -> int:
    """Of the largest pass. The multiple of the widest projection is fitted."""
    inputs = (".qkv", ".recurrent_in", ".mlp_gate_up")
    widest = max(shape[0] for name, shape in spec.dense_shapes().items() if name.endswith(inputs))
    experts = min(tokens, SLICE_TOKENS) * spec.top_k * (spec.hidden_size + spec.expert_width)
    return tokens * (3 * spec.hidden_size + 5 * widest // 2) + experts
