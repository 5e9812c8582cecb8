"""Which device and which cores a rank gets. Ranks on one machine share its cores out."""

import logging
import os
import platform
import socket
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pynvml
import torch

from rimuru.errors import StartupError
from rimuru.kernels.device import choose_device
from rimuru.utils.host_cpus import usable_cpus

logger = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Place(NamedTuple):
    """What a rank tells the others about where it runs."""

    card: str | None  # its UUID
    kind: str  # ranks of one kind compute the same bits from the same inputs
    near: frozenset[int]  # the CPUs that it may use on its card's NUMA node; empty if that is not known


def machine_name() -> str:
    """Containers that share a kernel have their own names, and two machines may have one name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


def own_device(name: str, neighbours: list[int], rank: int) -> torch.device:
    """`neighbours` are the ranks on this machine. A card that is named by its number is for all of them."""
    if (device := choose_device(name)).type == "cpu" or ":" in name:
        return device
    if len(neighbours) > (count := torch.cuda.device_count()):
        raise StartupError(
            f"this machine has {len(neighbours)} ranks, but torch sees {count} CUDA devices: lower "
            "--tensor-parallel-size, or check CUDA_VISIBLE_DEVICES"
        )
    return choose_device(f"cuda:{neighbours.index(rank)}")


def find_place(device: torch.device) -> Place:
    if device.type == "cpu":
        kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {torch.__version__}"
        return Place(None, kind, frozenset())
    card = torch.cuda.get_device_properties(device)
    kind = f"{card.name} {card.multi_processor_count} {torch.__version__}"
    return Place(str(card.uuid), kind, near_cpus(f"GPU-{card.uuid}"))


def near_cpus(uuid: str) -> frozenset[int]:
    with suppress(pynvml.NVMLError, OSError, ValueError):
        pynvml.nvmlInit()
        address = os.fsdecode(pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).busId)
        domain, _, rest = address.lower().partition(":")
        listed = (_PCI_DEVICES / f"{int(domain, 16):04x}:{rest}" / "local_cpulist").read_text()
        runs = [[int(end) for end in run.split("-")] for run in listed.split(",")]
        return frozenset(cpu for run in runs for cpu in range(run[0], run[-1] + 1)) & os.sched_getaffinity(0)
    return frozenset()


def share_of_cores(own: Place, neighbours: list[Place]) -> int:
    """An even share of the machine's cores, and no more than one of its node's. At least one."""
    share = usable_cpus() // len(neighbours)
    if own.near:
        share = min(share, usable_cpus(own.near) // sum(bool(own.near & each.near) for each in neighbours))
    return max(share, 1)


@contextmanager
def settled(place: Place, cores: int) -> Iterator[None]:
    """Holds this thread, and those that it starts, near the card. Linux then takes their memory from there
    too, for as long as the node has any."""
    threads = torch.get_num_threads()
    allowed = os.sched_getaffinity(0) if place.near else None
    if allowed:
        _hold_to(place.near)
    torch.set_num_threads(min(threads, cores))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if allowed:
            _hold_to(allowed)


def _hold_to(cpus: Set[int]) -> None:
    try:
        os.sched_setaffinity(0, cpus)
    except OSError as error:  # some sandboxes refuse
        logger.warning("This rank's threads may run far from its card: %s", error)
