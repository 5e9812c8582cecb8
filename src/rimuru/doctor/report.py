"""Words `rimuru doctor`'s findings, and what to change."""

import os
import resource
import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from rimuru.config import EngineConfig
from rimuru.doctor.checks import CardCheck, Findings
from rimuru.engine.sizing.budget import DESKTOP_HEADROOM, LEAST_DISK_RATE
from rimuru.engine.sizing.machine import SYSTEM_RESERVE, this_machine
from rimuru.plan.machines import GB, TFLOP
from rimuru.utils.host_cpus import usable_cpus
from rimuru.utils.units import GIB, MIB, format_size

_LANE_RATES = {3: 0.985 * GB, 4: 1.969 * GB, 5: 3.938 * GB}  # by PCIe generation
_POOR_SHARE_OF_LINK = 0.6  # the measured machine reaches 0.83
_BUSY_PERCENT = 25
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@dataclass(frozen=True)
class Host:
    cores: int
    busy_percent: float  # of all the machine's CPUs
    total_bytes: int
    available_bytes: int
    room_bytes: int  # that the server would take for experts and the host tier
    lock_limit: int | None
    has_huge_pages: bool
    has_compiler: bool  # and Python's headers

    @classmethod
    def read(cls) -> "Host":
        lock_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        machine = this_machine()
        compilers = filter(None, (os.environ.get("CC"), "gcc", "clang"))
        return cls(
            cores=usable_cpus(),
            busy_percent=psutil.cpu_percent(interval=0.2),
            total_bytes=machine.ram,
            available_bytes=machine.free.available,
            room_bytes=max(machine.ram_room(EngineConfig()), 0),
            lock_limit=None if lock_limit == resource.RLIM_INFINITY else lock_limit,
            has_huge_pages=not (_HUGE_PAGES.exists() and "[never]" in _HUGE_PAGES.read_text()),
            has_compiler=any(map(shutil.which, compilers))
            and Path(sysconfig.get_path("include"), "Python.h").exists(),
        )


def report(found: Findings, host: Host) -> str:
    lines = [f"{subject:<9}{text}" for subject, text in _facts(found, host)]
    changes = [f"- {change}" for change in (*found.obstacles, *_advice(found, host))]
    lines += ["", "To change:", *changes] if changes else ["", "Nothing to change."]
    options = " ".join(plan_options(found, host))
    return "\n".join([*lines, "", "To plan for this machine:", f"  rimuru plan MODEL {options}"])


def plan_options(found: Findings, host: Host) -> Iterator[str]:
    rates = found.rates
    if rates.device_memory and found.flops:
        yield f"--card {rates.device_memory / GB:.0f},{found.flops / TFLOP:.0f}"
    if found.chosen is not None:
        yield f"--device-memory {(found.chosen.total_bytes - DESKTOP_HEADROOM) // MIB}MiB"
    if rates.bus:
        yield f"--bus {max(rates.bus / GB, 0.1):.1f}"
    if rates.cpu:
        # The planner's figure is what bus and CPU share.
        shared = max(rates.cpu, rates.bus_and_cpu or 0)
        yield f"--cpu {max(shared / GB, 0.1):.1f} --cpu-threads {rates.cpu_threads}"
    if found.disk_rate:
        yield f"--disk {max(found.disk_rate / GB, 0.1):.1f}"
    yield f"--host-memory {host.total_bytes // MIB}MiB"


def _facts(found: Findings, host: Host) -> Iterator[tuple[str, str]]:
    rates = found.rates
    if found.torch is not None:
        build = f"for CUDA {found.cuda}" if found.cuda else "for the CPU only"
        driver = found.driver or ("none found" if found.cards_are_known else "not examined")
        yield "Torch", f"{found.torch}, built {build}; NVIDIA driver: {driver}"
    for card in found.cards:
        yield "Card", _describe(card)
    if not found.cards:
        yield "Card", "none found" if found.cards_are_known else "not examined"
    if found.chosen is not None and rates.device_memory:
        products = f", multiplies at {found.flops / TFLOP:.0f} TFLOP/s" if found.flops else ""
        yield "GPU", f"cuda:{found.chosen.index} reads {_rate(rates.device_memory)}{products}"
    yield "Bus", _rate(rates.bus)
    together = f"; with the bus, {_rate(rates.bus_and_cpu)}" if rates.bus_and_cpu else ""
    kernel = found.instruction_set or ("not examined" if found.torch is None else "none")
    yield "CPU", f"{_rate(rates.cpu)}{together} (cores: {host.cores}; kernel: {kernel})"
    yield "RAM", f"{format_size(host.total_bytes)}, of which {format_size(host.available_bytes)} is free"
    trial = f"a trial of {format_size(found.pinned_bytes)} succeeded" if found.pinned_bytes else "unconfirmed"
    limit = "unlimited" if host.lock_limit is None else format_size(host.lock_limit)
    yield "Pinnable", f"up to {format_size(host.room_bytes)} ({trial}; `ulimit -l`: {limit})"
    untried = found.is_complete and found.disk_rate is None
    yield (
        "Disk",
        _rate(found.disk_rate) + (", as it holds no download" if untried else "") + " (the hub's cache)",
    )


def _describe(card: CardCheck) -> str:
    free = "" if card.free_bytes is None else f" with {format_size(card.free_bytes)} free"
    link = f", PCIe {card.generation} x{card.lanes}" if card.lanes else ""
    capability = ".".join(map(str, card.capability))
    size = format_size(card.total_bytes)
    return f"cuda:{card.index} is {card.name}: {size}{free}, capability {capability}{link}"


def _rate(rate: float | None) -> str:
    return "not measured" if rate is None else f"{rate / GB:,.1f} GB/s"


def _advice(found: Findings, host: Host) -> Iterator[str]:
    if found.is_complete and not found.cards:
        yield _why_no_card(found)
    if (card := found.chosen) is not None:
        yield from _card_advice(card, found.rates.bus)
        if not host.has_compiler:
            yield "Triton needs a C compiler and Python's headers: install gcc and python3-dev"
        # A limit below the trial has been shown not to bind.
        if host.lock_limit is not None and 0 < found.pinned_bytes <= host.lock_limit < host.room_bytes:
            yield "The limit on locked memory may cap the experts in RAM: set `ulimit -l unlimited`"
    if not host.has_huge_pages:
        yield f"Huge pages are off, which slows the experts in RAM: write madvise to {_HUGE_PAGES}"
    if found.instruction_set == "portable":
        yield "This CPU lacks AVX2, so the CPU lane is slow: compare with --cpu-threads 0"
    if (held := host.total_bytes - host.available_bytes) > SYSTEM_RESERVE + GIB:
        yield (
            f"Other programs or a container's limit keep {format_size(held)} of RAM from the experts: "
            "free it if a model does not fit"
        )
    if found.disk_rate is not None and found.disk_rate < LEAST_DISK_RATE:
        yield "This disk is too slow for models larger than RAM: set HF_HOME to a folder on an SSD"
    if host.busy_percent > _BUSY_PERCENT:
        yield f"The CPUs were {host.busy_percent:.0f}% busy, so rates may be low: measure again when idle"


def _why_no_card(found: Findings) -> str:
    if found.driver is None:
        torch = "" if found.cuda else ", and a CUDA build of torch"
        return f"Models would run on the CPU. For a GPU, install NVIDIA's driver{torch}"
    if found.cuda is None:
        return "There is an NVIDIA driver, but this torch has no CUDA: install a CUDA build of torch"
    return (
        f"Torch sees no card: check CUDA_VISIBLE_DEVICES, and that driver {found.driver} supports "
        f"CUDA {found.cuda}"
    )


def _card_advice(card: CardCheck, bus: float | None) -> Iterator[str]:
    if card.free_bytes is not None and (held := card.total_bytes - card.free_bytes) > GIB:
        yield f"Other programs hold {format_size(held)} of cuda:{card.index}: free it for the experts"
    if card.lanes and card.most_lanes and card.lanes < card.most_lanes:
        yield (
            f"cuda:{card.index} has {card.lanes} of its {card.most_lanes} PCIe lanes, and missing experts "
            "cross them: move it to a wider slot"
        )
    link = (card.lanes or 0) * _LANE_RATES.get(card.generation or 0, 0)
    if bus and bus < _POOR_SHARE_OF_LINK * link:
        yield (
            f"The bus gives {_rate(bus)} of its link's {_rate(link)}: check for a riser cable, an empty "
            "memory channel, or RAM on another socket than the card's"
        )
