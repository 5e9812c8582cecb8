"""Holds the budgets against this machine's memory, and agrees on each size with the other ranks."""

import logging
from dataclasses import replace

from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.sizing import budget, host_budget
from rimuru.errors import StartupError
from rimuru.kernels.device import CardMemory
from rimuru.models.spec import ModelSpec
from rimuru.utils.host_memory import available_host_memory, require_host_memory
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)


class Sizing:
    """Every rank makes the same calls, and the one with the least of any memory sets that size for all."""

    def __init__(self, spec: ModelSpec, config: EngineConfig, card: CardMemory | None, ranks: Ranks) -> None:
        """Make it before any weight is loaded. Its own `config` offloads no more than the host can hold."""
        self._spec, self._card, self._ranks = spec, card, ranks
        self._host_room = self._own_host_room(config)
        self.config = self._limit_offloading(config) if card else config
        self._short_of_ram = self.config != config
        self.needs = budget.assess(spec, self.config, on_gpu=card is not None)

    def check_fit(self) -> int:
        """Gives the pool's size. On a GPU, that is an upper bound until the warm-up has run."""
        needs, config = self.needs, self.config
        if self._short_of_ram:
            logger.info("%s", host_budget.shortage(needs, config, self._host_room))
        budget.check_pool_memory(needs, config)
        host = needs.store_bytes + needs.host_embedding_bytes + budget.HOST_OVERHEAD
        what = f"{needs.experts.offloadable} experts ({format_size(needs.store_bytes)})"
        if self._card is not None:
            pool = self._gpu_pool_bytes(self._card, coming=needs.dense_bytes)
            remedy = "keep more experts on the GPU alone with --expert-offload-limit, or use a smaller model"
        else:
            available = min(available_host_memory().available, config.host_memory or 1 << 62)
            pool = budget.cpu_pool_bytes(needs, config, available // len(self._ranks.neighbours))
            host += needs.dense_bytes + pool
            what += f", dense weights ({format_size(needs.dense_bytes)}) and the pool ({format_size(pool)})"
            remedy = "lower --pool-memory, use --memory-policy resident, or use a smaller model"
        if tier := budget.asked_host_tier_bytes(needs, config):
            host += tier
            what = f"the host tier ({format_size(tier)}), {what}"
            remedy = f"lower --kv-offloading-size, {remedy}"
        host = self._ranks.machine_total(host)
        if (count := len(self._ranks.neighbours)) > 1:
            what = f"{count} ranks, each with {what}"
        require_host_memory(host, what, remedy)
        host_budget.require_within_limit(host, config, what, remedy)
        return self._ranks.least(pool)

    def pool_bytes_left(self, card: CardMemory) -> int:
        """Ask while the card holds all that serving will take outside the pool."""
        return self._ranks.least(self._gpu_pool_bytes(card, coming=0))

    def host_tier_bytes(self, pool_bytes: int) -> int:
        size = budget.asked_host_tier_bytes(self.needs, self.config)
        if self.config.kv_offloading_size is None and self._card is not None:
            size = budget.default_host_tier_bytes(self.needs, pool_bytes, self._host_room)
        return self._ranks.least(size)

    def _gpu_pool_bytes(self, card: CardMemory, coming: int) -> int:
        try:
            return budget.gpu_pool_bytes(self.needs, self.config, card.used(), card.free(), coming)
        except StartupError as error:
            if not self._short_of_ram:
                raise
            cause = host_budget.shortage(self.needs, self.config, self._host_room)
            raise host_budget.blame_ram(error, cause) from None

    def _own_host_room(self, config: EngineConfig) -> int:
        ranks, on_gpu = self._ranks, self._card is not None
        embedding = budget.assess(self._spec, config, on_gpu).host_embedding_bytes
        embeddings = ranks.machine_total(embedding)
        return host_budget.rank_room(host_budget.room(config), len(ranks.neighbours), embeddings) + embedding

    def _limit_offloading(self, config: EngineConfig) -> EngineConfig:
        own = host_budget.limit_offloading(self._spec, config, self._host_room).expert_offload_limit
        limits = [limit for limit in self._ranks.links.gather(own) if limit is not None]
        return replace(config, expert_offload_limit=min(limits, default=None))
