import os

import pytest

from rimuru.utils import cgroups
from rimuru.utils.host_cpus import _usable_cpus, usable_cpus

SIXTEEN = set(range(16))


@pytest.fixture(autouse=True)
def own_process(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path / "proc/self")


def machine(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(("allowed", "cores"), [(SIXTEEN, 8), ({0, 8}, 1), ({0, 1, 9}, 2), ({3, 4, 5}, 3)])
def test_hyperthreads_of_one_core_count_once(tmp_path, allowed, cores):
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
        for cpu in SIXTEEN
    }
    assert _usable_cpus(machine(tmp_path, siblings), allowed) == cores


def test_without_topology_or_cgroups_every_allowed_cpu_counts(tmp_path):
    assert _usable_cpus(tmp_path, SIXTEEN) == 16


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({"a/b": "max 100000"}, 16),
        ({"a/b": "450000 100000"}, 4),
        ({"a/b": "50000 100000"}, 1),
        ({"a/b": "6400000 100000"}, 16),
        ({"a/b": "800000 100000", "a": "150000 50000"}, 3),
        ({".": "200000 100000"}, 2),
        ({"other": "200000 100000"}, 16),
    ],
)
def test_version_2_takes_the_tightest_quota_above_the_process(tmp_path, limits, cores):
    files = {f"sys/fs/cgroup/{group}/cpu.max": limit for group, limit in limits.items()}
    files["proc/self/mountinfo"] = f"30 20 0:30 / {tmp_path}/sys/fs/cgroup rw - cgroup2 none rw"
    assert _usable_cpus(machine(tmp_path, files | {"proc/self/cgroup": "0::/a/b"}), SIXTEEN) == cores


@pytest.mark.parametrize(
    ("mounted", "group"), [("/", "cpu/docker/abc"), ("/", "cpu"), ("/docker/abc", "cpu")]
)
@pytest.mark.parametrize(("quota", "cores"), [(-1, 16), (600000, 6)])
def test_version_1_quota(tmp_path, mounted, group, quota, cores):
    files = {
        "proc/self/cgroup": "5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/abc\n0::/",
        "proc/self/mountinfo": f"30 20 0:30 {mounted} {tmp_path}/sys/fs/cgroup/cpu rw - cgroup x cpu,cpuacct",
        f"sys/fs/cgroup/{group}/cpu.cfs_quota_us": quota,
        f"sys/fs/cgroup/{group}/cpu.cfs_period_us": 100000,
    }
    assert _usable_cpus(machine(tmp_path, files), SIXTEEN) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU sets")
def test_follows_the_real_cpu_set():
    allowed = os.sched_getaffinity(0)
    assert 1 <= usable_cpus() <= len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)
