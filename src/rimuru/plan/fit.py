"""How a model fits a machine that is only described."""

from dataclasses import dataclass, replace

from rimuru.checkpoint.shards import slice_spec
from rimuru.config import EngineConfig
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.budget import Needs
from rimuru.engine.sizing.estimate import estimate_plan
from rimuru.engine.sizing.machine import PROCESS_BYTES, RANK_BYTES, READER_BYTES, CardRoom, MachineMemory
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.models.spec import ModelSpec
from rimuru.plan.machines import Card
from rimuru.scheduler.cache_manager import trusted_prefix_bytes
from rimuru.scheduler.slots import ExpertSlots
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB

_ENDLESS = MachineMemory(ram=1 << 60, free=HostMemory(1 << 60, "no other limit"))


@dataclass(frozen=True)
class Fit:
    """Of rank 0, which holds a little more than the others."""

    spec: ModelSpec  # of its slice, with any packing
    config: EngineConfig  # with any limit that short RAM sets
    needs: Needs
    slots: ExpertSlots
    pool_bytes: int
    working_bytes: int  # on the GPU, besides dense weights and the pool
    tier_bytes: int
    pass_tokens: int
    prefix_bytes: int  # of the pool, that cached prefixes keep from experts

    @property
    def host_bytes(self) -> int:
        """Of all the ranks."""
        processes = PROCESS_BYTES + (self.ranks - 1) * RANK_BYTES
        each = self.needs.store_bytes + self.tier_bytes + READER_BYTES * self.needs.uses_disk
        return self.ranks * each + self.needs.host_weight_bytes + processes

    @property
    def ranks(self) -> int:
        return self.config.tensor_parallel_size

    @property
    def uncached_bytes(self) -> int:
        """Of the pool, what cached prefixes leave to experts and requests."""
        return self.pool_bytes - self.prefix_bytes

    @property
    def pool_tokens(self) -> int:
        return self.slots.max_kv_pages * self.needs.geometry.kv_tokens

    @property
    def longest_context(self) -> int:
        return min(self.pool_tokens, self.needs.max_model_len)

    def holds(self, requests: int, tokens_each: int) -> bool:
        return self._room(requests, tokens_each) >= self.slots.least

    def slots_beside(self, requests: int, tokens_each: int) -> int:
        """And beside the cached prefixes, which give way only once experts cannot."""
        room = self._room(requests, tokens_each, self.prefix_bytes // self.needs.geometry.kv_bytes)
        return max(min(room, self.slots.most), self.slots.least)

    def expert_pages_taken(self, tokens: int) -> float:
        """By one request."""
        geometry = self.needs.geometry
        state = self.needs.state.pages(tokens) * (geometry.ssm_bytes + geometry.conv_bytes)
        return (-(-tokens // geometry.kv_tokens) * geometry.kv_bytes + state) / self.slots.slot_bytes

    def _room(self, requests: int, tokens_each: int, cached_pages: int = 0) -> int:
        kv = -(-tokens_each // self.needs.geometry.kv_tokens)
        return self.slots.room(requests * kv + cached_pages, requests * self.needs.state.pages(tokens_each))


def described_memory(config: EngineConfig, card: Card | None, memory: MachineMemory | None) -> MachineMemory:
    """Without `memory`, only `config` limits the RAM."""
    room = CardRoom(card.usable_bytes or config.device_memory or GIB, budget.CUDA_BYTES) if card else None
    return replace(memory or _ENDLESS, card=room, ranks=config.tensor_parallel_size)


def fit(
    whole: ModelSpec, config: EngineConfig, card: Card | None, memory: MachineMemory | None = None
) -> Fit:
    """Raises the `StartupError` that the server would."""
    own = slice_spec(whole, config.tensor_parallel_size)
    spec, plan = estimate_plan(own, config, described_memory(config, card, memory))
    needs = plan.needs
    allocator = Allocator(needs.geometry, budget.huge_pages(needs, plan.pool_bytes))
    slots = ExpertSlots(allocator, needs.experts, make_adjuster(plan.config, needs.experts), needs.state)
    working = budget.working_bytes(spec, needs, plan.pass_tokens) + budget.GROWTH_MARGIN
    pool, tier = allocator.total_bytes, plan.tier_bytes
    prefixes = trusted_prefix_bytes(pool, tier)
    return Fit(spec, plan.config, needs, slots, pool, working, tier, plan.pass_tokens, prefixes)
