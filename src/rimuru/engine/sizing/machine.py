"""What a memory plan knows of a machine. The server reads it from its own; the planner is told it."""

from dataclasses import dataclass
from typing import NamedTuple

import psutil

from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import HOST_OVERHEAD
from rimuru.utils.host_memory import HostMemory, available_host_memory
from rimuru.utils.units import GIB

SYSTEM_RESERVE = 6 * GIB  # of the machine's RAM, for everything that is not the server
PROCESS_BYTES = 2 * GIB  # the server's two processes, with torch and CUDA but without weights
READER_BYTES = GIB // 2  # more for each rank that reads experts from the disk: its buffers and tables
RANK_BYTES = 3 * GIB // 2  # each further rank's process, likewise


class CardRoom(NamedTuple):
    capacity: int  # the most that this process could hold
    overhead: int  # what it holds besides dense weights and the pool: CUDA, graphs and activations


@dataclass(frozen=True, kw_only=True)
class MachineMemory:
    """As one rank sees it before any weight is loaded. Sizes are in bytes."""

    ram: int
    free: HostMemory
    card: CardRoom | None = None
    ranks: int = 1  # on this machine
    others_weights: int = 0  # what its other ranks keep in RAM besides experts
    pinnable: int | None = None  # by this rank; known only once CUDA has refused
    most_offloaded: int | None = None  # experts: all ranks keep the same ones on the device alone
    most_stored: int | None = None  # as --expert-host-memory: if one rank reads from the disk, all do

    @property
    def process_bytes(self) -> int:
        """Of all its ranks beside a GPU, without weights."""
        return PROCESS_BYTES + (self.ranks - 1) * RANK_BYTES

    def ram_room(self, config: EngineConfig) -> int:
        """For the weights and host tiers of all its ranks."""
        total = min(self.ram, config.host_memory or self.ram)
        room = min(total - SYSTEM_RESERVE - PROCESS_BYTES, self.free.available - HOST_OVERHEAD)
        return room - (self.ranks - 1) * RANK_BYTES


def this_machine() -> MachineMemory:
    return MachineMemory(ram=psutil.virtual_memory().total, free=available_host_memory())
