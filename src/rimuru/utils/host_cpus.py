"""How many cores this process can keep busy."""

import os
from collections.abc import Iterator, Set
from pathlib import Path, PurePosixPath

import psutil


def usable_cpus(among: Set[int] | None = None) -> int:
    """Physical cores within `among` or the process's CPU set, capped by its cgroup quota. At least one."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    return _usable_cpus(Path("/"), among or os.sched_getaffinity(0))


def _usable_cpus(root: Path, allowed: Set[int]) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in allowed}
    # Quotas round down: spinning threads that overdraw one are all stopped until its next period.
    quotas = [quota for group in _cpu_cgroups(root) if (quota := _whole_quota(group)) is not None]
    return max(1, min([len(cores), *quotas]))


def _cpu_cgroups(root: Path) -> Iterator[Path]:
    """The process's cgroups and their ancestors. A container sees only some, under shorter paths."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = PurePosixPath(path).parts[1:]
        for mount in {controllers, "cpu"} if controllers else {""}:
            for depth in range(len(names) + 1):
                yield root.joinpath("sys/fs/cgroup", mount, *names[:depth])


def _whole_quota(group: Path) -> int | None:
    version_2 = _read(group / "cpu.max").split()
    quota, period = version_2 or (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
    # No limit reads "max" or "-1".
    return int(quota) // int(period) if quota.isdigit() and period.isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
