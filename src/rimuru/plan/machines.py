"""Cards, buses, CPUs and disks that a plan can assume, each with where its figures come from."""

import math
from dataclasses import dataclass

from rimuru.engine.sizing.machine import MachineMemory
from rimuru.scheduler.policy.costs import Rates
from rimuru.utils.units import GIB, MIB

GB, TFLOP = 1e9, 1e12
MEASURED, SPECIFIED, GIVEN = "measured", "specification", "given"
THIS_MACHINE = "this machine"

_DRIVER_BYTES = 512 * MIB  # of a card's nominal size, which no process can have
# Shares of a specification that the measured machine reaches. RAM's is assumed.
_CARD_SHARE, _BUS_SHARE, _RAM_SHARE = 0.9, 0.83, 0.7
_DISK_SHARE = 0.7  # assumed
_THREAD_READ = 9.3 * GB  # the most; a slower host gives each thread less
_AMX_THREAD_FLOPS = 175e9  # the most that the CPU lane's kernel was seen to reach
_AVX2_THREAD_FLOPS = 60e9  # assumed: half the peak at 3.75 GHz


@dataclass(frozen=True)
class Card:
    name: str
    source: str
    read: float
    flops: float
    usable_bytes: int | None  # `None`: as large as --device-memory
    bus: str = "pcie5"  # the one in `BUSES` that is as fast as its own link


@dataclass(frozen=True)
class Bus:
    name: str
    source: str
    rate: float


@dataclass(frozen=True)
class Cpu:
    name: str
    source: str
    read: float  # by all its threads
    read_with_bus: float  # the sum of both
    threads: int  # that the CPU lane takes by default
    thread_flops: float


@dataclass(frozen=True)
class Disk:
    name: str
    source: str
    rate: float  # of direct reads


def _specified_card(name: str, gib: float, gb_per_second: float, tflops: float, bus: str = "pcie4") -> Card:
    read = _CARD_SHARE * gb_per_second * GB
    return Card(name, SPECIFIED, read, tflops * TFLOP, int(gib * GIB) - _DRIVER_BYTES, bus)


def _specified_cpu(name: str, gb_per_second: float, cores: int) -> Cpu:
    read = _RAM_SHARE * gb_per_second * GB
    return Cpu(name, SPECIFIED, read, read, cores - 2, _AVX2_THREAD_FLOPS)


# Arithmetic is the peak for dense BF16 products that are summed in FP32. Sizes leave out ECC's share.
CARDS = {
    card.name: card
    for card in (
        Card("h100", MEASURED, 3006 * GB, 989 * TFLOP, 80 * GIB - _DRIVER_BYTES),
        _specified_card("rtx-3060", 12, 360, 25),
        _specified_card("rtx-3060-ti", 8, 448, 32),
        _specified_card("rtx-3070", 8, 448, 41),
        _specified_card("rtx-3080", 10, 760, 60),
        _specified_card("rtx-3080-ti", 12, 912, 68),
        _specified_card("rtx-3090", 24, 936, 71),
        _specified_card("rtx-3090-ti", 24, 1008, 80),
        _specified_card("rtx-4060", 8, 272, 30, "pcie3"),  # eight lanes of PCIe 4
        _specified_card("rtx-4060-ti", 16, 288, 44, "pcie3"),  # eight lanes of PCIe 4
        _specified_card("rtx-4070", 12, 504, 58),
        _specified_card("rtx-4070-super", 12, 504, 71),
        _specified_card("rtx-4070-ti", 12, 504, 80),
        _specified_card("rtx-4070-ti-super", 16, 672, 88),
        _specified_card("rtx-4080", 16, 717, 97),
        _specified_card("rtx-4080-super", 16, 736, 104),
        _specified_card("rtx-4090", 24, 1008, 165),
        _specified_card("rtx-5060", 8, 448, 38),  # eight lanes of PCIe 5
        _specified_card("rtx-5060-ti", 16, 448, 47),  # eight lanes of PCIe 5
        _specified_card("rtx-5070", 12, 672, 62, "pcie5"),
        _specified_card("rtx-5070-ti", 16, 896, 88, "pcie5"),
        _specified_card("rtx-5080", 16, 960, 113, "pcie5"),
        _specified_card("rtx-5090", 32, 1792, 210, "pcie5"),
        _specified_card("rtx-a6000", 48, 768, 155),
        _specified_card("rtx-6000-ada", 48, 960, 364),
        _specified_card("rtx-pro-6000", 96, 1792, 504, "pcie5"),
        _specified_card("a10", 22.5, 600, 125),
        _specified_card("l4", 22.5, 300, 121),
        _specified_card("l40s", 45, 864, 362),
        _specified_card("a100-40gb", 40, 1555, 312),
        _specified_card("a100", 80, 1935, 312),
        _specified_card("h200", 140, 4800, 989, "pcie5"),
    )
}
BUSES = {
    bus.name: bus
    for bus in (
        Bus("pcie5", MEASURED, 52.4 * GB),
        Bus("pcie4", SPECIFIED, _BUS_SHARE * 31.5 * GB),
        Bus("pcie3", SPECIFIED, _BUS_SHARE * 15.75 * GB),
    )
}
CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("xeon", MEASURED, 93 * GB, 116 * GB, 14, _AMX_THREAD_FLOPS),
        _specified_cpu("ddr5", 89.6, 8),  # two channels of DDR5-5600
        _specified_cpu("ddr4", 51.2, 8),  # two channels of DDR4-3200
        _specified_cpu("server", 460.8, 32),  # twelve channels of DDR5-4800
    )
}
DISKS = {
    name: Disk(name, SPECIFIED, _DISK_SHARE * gb_per_second * GB)
    for name, gb_per_second in (("nvme4", 7.0), ("nvme5", 14.0), ("nvme3", 3.5))
}


def given_card(gb_per_second: float, tflops: float) -> Card:
    return Card("custom", GIVEN, gb_per_second * GB, tflops * TFLOP, None)


def given_bus(gb_per_second: float) -> Bus:
    return Bus("custom", GIVEN, gb_per_second * GB)


def given_disk(gb_per_second: float) -> Disk:
    return Disk("custom", GIVEN, gb_per_second * GB)


def given_cpu(gb_per_second: float) -> Cpu:
    """With as many threads as that rate takes."""
    read = gb_per_second * GB
    return Cpu("custom", GIVEN, read, read, math.ceil(read / _THREAD_READ), _AVX2_THREAD_FLOPS)


@dataclass(frozen=True)
class Machine:
    card: Card | None = CARDS["h100"]  # only the measured machine may have none
    bus: Bus = BUSES["pcie5"]
    cpu: Cpu = CPUS["xeon"]
    memory: MachineMemory | None = None  # `None`: as much RAM as --host-memory
    disk: Disk = DISKS["nvme4"]

    def lane_threads(self, asked: int | None, ranks: int = 1) -> int:
        """Of each rank. Each keeps a core for its own loop."""
        return max((self.cpu.threads + 1) // ranks - 1, 0) if asked is None else asked

    def rates(self, threads: int, ranks: int = 1) -> Rates:
        """Of each rank, with that many `threads`. Each has a bus of its own, and all share the RAM."""
        assert self.card is not None
        # A thread waits for the RAM's latency, so a few get no more each than all of them do.
        thread_read = min(self.cpu.read / max(self.cpu.threads, 1), _THREAD_READ)
        return Rates(
            gpu_read=self.card.read,
            gpu_flops=self.card.flops,
            bus=self.bus.rate,
            cpu_read=min(threads * thread_read, self.cpu.read / ranks),
            cpu_flops=threads * self.cpu.thread_flops,
            host_read=self.cpu.read_with_bus / ranks,
        )
