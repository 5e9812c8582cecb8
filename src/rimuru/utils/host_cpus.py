"""How many cores this process can keep busy."""

import os
from collections.abc import Set
from pathlib import Path

import psutil

from rimuru.utils.cgroups import enclosing_groups, read


def usable_cpus(among: Set[int] | None = None) -> int:
    """Physical cores within `among` or the process's CPU set, capped by its cgroup quota. At least one."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    return _usable_cpus(Path("/"), among or os.sched_getaffinity(0))


def _usable_cpus(root: Path, allowed: Set[int]) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read(root / topology.format(cpu)) or cpu for cpu in allowed}
    # Quotas round down: spinning threads that overdraw one are all stopped until its next period.
    quotas = [quota for group, _ in enclosing_groups("cpu") if (quota := _whole_quota(group)) is not None]
    return max(1, min([len(cores), *quotas]))


def _whole_quota(group: Path) -> int | None:
    version_2 = read(group / "cpu.max").split()
    quota, period = version_2 or (read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us"))
    # No limit reads "max" or "-1".
    return int(quota) // int(period) if quota.isdigit() and period.isdigit() else None
