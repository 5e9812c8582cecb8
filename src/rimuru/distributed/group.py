"""One rank's place among the others."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

from rimuru.checkpoint.source import WHOLE, ModelSource, Shard, Weights
from rimuru.config import EngineConfig
from rimuru.distributed import placement, probe
from rimuru.distributed.collectives import Collectives, join_group
from rimuru.distributed.links import Links, restore
from rimuru.distributed.rendezvous import Rendezvous
from rimuru.errors import StartupError
from rimuru.kernels.device import CardMemory
from rimuru.layers.peers import Peers
from rimuru.utils.host_cpus import usable_cpus

logger = logging.getLogger(__name__)

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """By default, an engine that is alone. All ranks call the methods that take a value in the same order."""

    shard: Shard = WHOLE
    links: Links = field(default_factory=lambda: Links(0, {}))
    peers: Peers | None = None
    neighbours: tuple[int, ...] = (0,)  # the ranks on this machine, this one among them
    cores: int = field(default_factory=usable_cpus)  # this rank's share
    device: torch.device | None = None  # None leaves it to the settings
    card: CardMemory | None = None  # made before NCCL took any memory
    capturable: bool = True  # whether the collectives can be part of a CUDA graph

    @property
    def leads(self) -> bool:
        return self.shard.rank == 0

    def own_settings(self, config: EngineConfig) -> EngineConfig:
        """The ranks share the host tier's size out, and only the first reads and writes profiles."""
        if self.peers is None:
            return config
        tier = config.kv_offloading_size
        config = replace(
            config,
            device=str(self.device or config.device),
            kv_offloading_size=tier and tier / self.shard.size,
            enforce_eager=config.enforce_eager or not self.capturable,
        )
        return config if self.leads else replace(config, expert_profile=None, save_expert_profile=None)

    @contextmanager
    def open_slice(self, source: ModelSource) -> Iterator[Weights]:
        """A machine's first rank downloads what is missing, and the others wait for it."""
        downloads = self.shard.rank == self.neighbours[0]
        if not downloads:
            self.links.gather(None)
        with closing(source.open(self.shard)) as weights:
            if downloads:
                self.links.gather(None)
            yield weights

    def first(self, value: Value, kind: Any = None) -> Value:
        """Rank 0's. `kind` is its type, if that may differ from the type of this rank's."""
        if not self.leads:
            return restore(kind or type(value), self.links.receive())
        self.links.send(value)
        return value

    def least(self, value: int) -> int:
        return min(self.links.gather(value))

    def machine_total(self, value: int) -> int:
        values = self.links.gather(value)
        return sum(values[rank] for rank in self.neighbours)


def form_ranks(links: Links, rendezvous: Rendezvous, config: EngineConfig, resources: ExitStack) -> Ranks:
    """Every rank calls this at once. `resources` gets what must be closed."""
    shard, machines = Shard(links.rank, config.tensor_parallel_size), links.gather(placement.machine_name())
    neighbours = [rank for rank, name in enumerate(machines) if name == machines[shard.rank]]
    device = placement.own_device(config.device, neighbours, shard.rank)
    everyone = restore(list[placement.Place], links.gather(own := placement.find_place(device)))
    backend = _backend(everyone, config, shard)
    cores = placement.share_of_cores(own, [everyone[rank] for rank in neighbours])
    resources.enter_context(placement.settled(own, cores))
    if backend == "nccl":
        probe.choose_transport(links, partial(probe.all_reduce_works, rendezvous, shard, backend, device))
    card = CardMemory(device) if device.type == "cuda" else None
    # On a CPU, a product's rounding depends on the threads too.
    alike = len(set(links.gather(own.kind if card else f"{own.kind} {torch.get_num_threads()}"))) == 1
    join_group(rendezvous.store("group"), rendezvous, shard, backend, device)
    peers = resources.enter_context(closing(Collectives(links, alike)))
    # The warm-up shares no tokens, and NCCL takes memory for a kind of call when it first meets it.
    peers.all_reduce_max(torch.zeros(2, dtype=torch.int64, device=device))
    if shard.rank == 0:
        logger.info("%d ranks on %d machine(s), over %s", shard.size, len(set(machines)), backend)
    return Ranks(
        shard=shard,
        links=links,
        peers=peers,
        neighbours=tuple(neighbours),
        cores=cores,
        device=device,
        card=card,
        capturable=peers.capturable,
    )


def _backend(everyone: list[placement.Place], config: EngineConfig, shard: Shard) -> str:
    cards = [place.card for place in everyone]
    if not any(cards):
        return "gloo"
    if not all(cards):
        raise StartupError(
            f"rank {cards.index(None)} has no GPU, but others do: give every machine --device cuda, or cpu"
        )
    if len(set(cards)) == len(cards):
        return "nccl"
    if config.pool_memory is None:
        raise StartupError(
            f"--device {config.device} puts several ranks on one card: use --device cuda, and choose the "
            "cards with CUDA_VISIBLE_DEVICES. To share the card for a test, give --pool-memory"
        )
    if shard.rank == 0:
        logger.warning("Ranks share a card, so they add up through the host and use no graphs: this is slow")
    return "gloo"
