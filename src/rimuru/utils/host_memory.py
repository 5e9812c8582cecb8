"""How much more host RAM this process can take before it swaps or is killed."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from rimuru.utils.units import format_size

_PROCESS = Path("/proc/self")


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
    for group, controller in _memory_groups():
        limits += _group_limits(group, controller)
    return min(limits, key=lambda limit: limit.available)


def _memory_groups() -> Iterator[tuple[Path, _Controller]]:
    """The folders of this process's cgroup and of every ancestor that it can see."""
    memberships = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships[_V1 if controllers else _V2] = PurePosixPath(group)
    for root, mount, controller in _memory_mounts():
        # A container may be told its group's path on the host, yet have only that group mounted.
        if controller not in memberships or not memberships[controller].is_relative_to(root):
            continue
        below = memberships[controller].relative_to(root)
        for level in (below, *below.parents):
            yield mount / level, controller


def _memory_mounts() -> Iterator[tuple[str, Path, _Controller]]:
    """Yields (the group at the top of the mount, the mount point, the controller)."""
    for line in _read(_PROCESS / "mountinfo").split("\n"):
        place, _, filesystem = line.partition(" - ")
        kind, *rest = filesystem.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in rest[-1].split(",")):
            root, mount = (_unescape(field) for field in place.split(" ")[3:5])
            yield root, Path(mount), _V2 if kind == "cgroup2" else _V1


def _group_limits(group: Path, controller: _Controller) -> Iterator[HostMemory]:
    stats = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) (\d+)$", _read(group / "memory.stat"))}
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


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None  # "max" is no limit


def _read(path: Path) -> str:
    """Empty where there is no such file: on other systems, or in a group without the memory controller."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
