"""Plans this machine's memory with the other ranks, and takes the host's part before any weight is fetched.

Every rank makes the same calls, and the one with the least of any memory sets that size for all.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from rimuru.config import EngineConfig
from rimuru.distributed.group import Ranks
from rimuru.engine.sizing import budget
from rimuru.engine.sizing.budget import Needs
from rimuru.engine.sizing.estimate import head_obstacle
from rimuru.engine.sizing.machine import CardRoom, MachineMemory, this_machine
from rimuru.engine.sizing.packing import fits_in_ram, packs, uses_disk, with_packing
from rimuru.engine.sizing.plan import MemoryPlan, offload_limit, plan_memory, store_bound, with_overhead
from rimuru.errors import StartupError
from rimuru.experts.store import HostStore
from rimuru.kernels import native
from rimuru.kernels.device import CardMemory
from rimuru.kernels.pinned import HostBuffer, PinRefused, pinning_up_to
from rimuru.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_PINNED_SHARE = 0.9  # of a limit that was found: CUDA and the steps' inputs need pinned memory too


@dataclass(frozen=True)
class Reservation:
    """On a GPU the buffers are pinned, and the plan's pool is an upper bound until the warm-up has run."""

    spec: ModelSpec  # with any packing
    machine: MachineMemory
    plan: MemoryPlan
    store: HostStore
    embedding: HostBuffer
    tier: HostBuffer
    tower: HostBuffer

    def pool_bytes_left(self, card: CardMemory, ranks: Ranks) -> int:
        """Ask while the card holds all that serving will take outside the pool."""
        machine = replace(self.machine, card=_card_room(card, self.plan.needs.dense_bytes))
        return ranks.least(with_overhead(self.plan, machine).pool_bytes)


def reserve(
    spec: ModelSpec,
    config: EngineConfig,
    card: CardMemory | None,
    ranks: Ranks,
    make_store: Callable[[ModelSpec, Needs], HostStore],
    resources: ExitStack,
    plain_layers: Collection[int] = (),
) -> Reservation:
    """Nothing tells how much CUDA can pin but a refusal, after which the plan is made again."""
    machine = _machine(spec, config, card, ranks)
    while True:
        held = _agreed_packing(spec, config, machine, ranks, plain_layers)  # a refusal may call for the disk
        plan = _agreed_plan(held, config, machine, ranks)
        reservation = _take(held, machine, plan, make_store(held, plan.needs), ranks, resources)
        if reservation is not None:
            break
        with pinning_up_to(plan.pinned_bytes) as pinned:  # held until every rank has its part of the limit
            share = ranks.machine_total(pinned) // machine.ranks
        machine = replace(machine, pinnable=int(_PINNED_SHARE * share))
    if plan.shortage is not None:
        logger.info("%s", plan.shortage)
    return reservation


def own_head_obstacle(
    drafting: ModelSpec, plain: ModelSpec, config: EngineConfig, card: CardMemory | None, ranks: Ranks
) -> str | None:
    return head_obstacle(drafting, plain, config, _machine(plain, config, card, ranks))


def _machine(spec: ModelSpec, config: EngineConfig, card: CardMemory | None, ranks: Ranks) -> MachineMemory:
    weight_bytes = budget.assess(spec, config, on_gpu=card is not None).host_weight_bytes
    return replace(
        this_machine(),
        card=None if card is None else _card_room(card, dense_bytes=0),
        ranks=len(ranks.neighbours),
        others_weights=ranks.machine_total(weight_bytes) - weight_bytes,
    )


def _card_room(card: CardMemory, dense_bytes: int) -> CardRoom:
    used = card.used()
    return CardRoom(capacity=used + card.free(), overhead=used - dense_bytes)


def _agreed_packing(
    spec: ModelSpec, config: EngineConfig, machine: MachineMemory, ranks: Ranks, plain_layers: Collection[int]
) -> ModelSpec:
    if not any(ranks.links.gather(packs(spec, config, machine))):
        return spec
    if reason := next(filter(None, ranks.links.gather(native.unavailable_reason())), None):
        if config.expert_packing == "on":
            raise StartupError(f"--expert-packing is on, but {reason}")
        logger.warning("Experts stay a third larger than they need be, since %s", reason)
        return spec
    packed = with_packing(spec, config, plain_layers)
    # Each page class needs slots for a whole layer, so in the smallest pools one class fits and two do not.
    has_room = (
        fits_in_ram(packed, config, machine) if plain_layers else not uses_disk(packed, config, machine)
    )
    if not all(ranks.links.gather(has_room)):
        logger.info("There is no room to keep packed experts in the pool and in RAM, so all stay plain")
        return spec
    return packed


def _agreed_plan(spec: ModelSpec, config: EngineConfig, machine: MachineMemory, ranks: Ranks) -> MemoryPlan:
    def least(own: int | None) -> int | None:
        return min((each for each in ranks.links.gather(own) if each is not None), default=None)

    machine = replace(machine, most_stored=least(store_bound(spec, config, machine)))
    config = replace(config, expert_host_memory=machine.most_stored)
    plan = plan_memory(
        spec, config, replace(machine, most_offloaded=least(offload_limit(spec, config, machine)))
    )
    tokens = ranks.least(plan.pass_tokens)
    return replace(
        plan,
        pool_bytes=ranks.least(plan.pool_bytes),
        tier_bytes=ranks.least(plan.tier_bytes),
        pass_tokens=tokens,
    )


def _take(
    spec: ModelSpec,
    machine: MachineMemory,
    plan: MemoryPlan,
    store: HostStore,
    ranks: Ranks,
    resources: ExitStack,
) -> Reservation | None:
    """`None`, and nothing held, if CUDA refuses any rank."""
    embedding, tier = HostBuffer(plan.needs.host_embedding_bytes), HostBuffer(plan.tier_bytes)
    tower = HostBuffer(plan.needs.tower_bytes)
    buffers = [embedding, tier, tower, *[store.buffer] * bool(store.experts)]
    with ExitStack() as pinned:
        refused = False
        try:
            for buffer in buffers if machine.card is not None else ():
                buffer.bytes.zero_()  # faults the pages in on every core, where the driver would use one
                pinned.enter_context(closing(buffer)).pin()
        except PinRefused:
            refused = True
        if any(ranks.links.gather(refused)):
            return None
        resources.enter_context(pinned.pop_all())
    return Reservation(spec, machine, plan, store, embedding, tier, tower)
