"""How much more host RAM this process can take before it swaps or is killed."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from rimuru.utils.cgroups import enclosing_groups, read
from rimuru.utils.units import format_size


class HostMemory(NamedTuple):
    available: int  # bytes
    limit_name: str  # the limit that binds, with its size, worded to follow "under"


class _Controller(NamedTuple):
    """What one version of cgroups calls things."""

    limits: tuple[str, ...]
    usage: str
    # Keys of memory.stat. These lists leave out shared memory, which counts as cache but cannot be dropped.
    page_cache: tuple[str, ...]


# Past memory.high a group is not killed, but it is throttled to a standstill.
_V2 = _Controller(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_V1 = _Controller(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)


def available_host_memory() -> HostMemory:
    """The least that the machine and each enclosing cgroup have left. Page cache counts as free."""
    machine = psutil.virtual_memory()
    limits = [HostMemory(machine.available, f"the machine's {format_size(machine.total)} of RAM")]
    for group, version in enclosing_groups("memory"):
        limits += _group_limits(group, _V1 if version == 1 else _V2)
    return min(limits, key=lambda limit: limit.available)


def _group_limits(group: Path, controller: _Controller) -> Iterator[HostMemory]:
    stats = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) (\d+)$", read(group / "memory.stat"))}
    cache = sum(stats.get(key, 0) for key in controller.page_cache)
    held = max(0, (_read_number(group / controller.usage) or 0) - cache)
    limits = {str(group / name): _read_number(group / name) for name in controller.limits}
    # Version 1 also reports the limits of ancestors that are hidden from a container.
    limits[str(group / "memory.stat")] = stats.get("hierarchical_memory_limit")
    for origin, limit in limits.items():
        if limit is not None:
            yield HostMemory(
                max(0, limit - held), f"the container's limit of {format_size(limit)} ({origin})"
            )


def _read_number(path: Path) -> int | None:
    text = read(path)
    return int(text) if text.isdecimal() else None  # "max" is no limit
