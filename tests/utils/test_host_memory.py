from types import SimpleNamespace

import psutil
import pytest

from rimuru.utils import cgroups
from rimuru.utils.host_memory import available_host_memory
from rimuru.utils.units import GIB

V1_UNLIMITED = (1 << 63) - 4096


class Machine:
    """128 GiB of RAM, 100 of them available, and whatever cgroups a test gives it."""

    def __init__(self, folder):
        self.process = folder / "self"
        self.mount = folder / "control groups"
        self.process.mkdir()

    def join(self, version, group, mounted="/"):
        membership, filesystem = {1: ("4:memory", "cgroup cgroup rw,memory"), 2: ("0:", "cgroup2 none rw")}[
            version
        ]
        (self.process / "cgroup").write_text(f"5:cpu,cpuacct:/elsewhere\n{membership}:{group}\n")
        mount = str(self.mount).replace(" ", r"\040")
        (self.process / "mountinfo").write_text(
            f"20 1 8:1 / / rw - ext4 /dev/root rw\n30 20 0:30 {mounted} {mount} rw shared:9 - {filesystem}\n"
        )

    def group(self, path, stat=None, **files):
        folder = self.mount / path
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / f"memory.{name}").write_text(f"{value}\n")
        (folder / "memory.stat").write_text(
            "".join(f"{key} {value}\n" for key, value in (stat or {}).items())
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(cgroups, "_PROCESS", machine.process)
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * GIB, available=100 * GIB)
    )
    return machine


def test_a_containers_limit_is_named(machine):
    machine.join(2, "/")
    machine.group(".", max=8 * GIB, current=GIB)
    name = f"the container's limit of 8.00 GiB ({machine.mount}/memory.max)"
    assert available_host_memory() == (7 * GIB, name)


def test_page_cache_is_reclaimable_but_shared_memory_is_not(machine):
    machine.join(2, "/")
    stat = {"anon": GIB, "file": 7 * GIB, "shmem": 2 * GIB, "active_file": 2 * GIB, "inactive_file": 3 * GIB}
    machine.group(".", stat, max=8 * GIB, current=8 * GIB)
    assert available_host_memory().available == 5 * GIB


def test_the_enclosing_group_with_least_left_binds(machine):
    machine.join(2, "/pods/pod/job")
    machine.group("pods", max=64 * GIB, current=60 * GIB)
    machine.group("pods/pod", max=16 * GIB, current=GIB)
    machine.group("pods/pod/job", max="max", high="max", current=GIB)
    memory = available_host_memory()
    assert memory.available == 4 * GIB
    assert "pods/memory.max" in memory.limit_name


def test_the_throttling_limit_binds_too_and_may_be_exceeded(machine):
    machine.join(2, "/job")
    machine.group("job", max="max", high=4 * GIB, current=5 * GIB)
    memory = available_host_memory()
    assert memory.available == 0
    assert "memory.high" in memory.limit_name


@pytest.mark.parametrize("mounted", ["/", "/docker/abc"])
def test_version_1_with_only_the_containers_group_mounted(machine, mounted):
    machine.join(1, "/docker/abc", mounted)
    stat = {"inactive_file": 0, "total_inactive_file": 2 * GIB, "total_active_file": GIB}
    machine.group(".", stat, limit_in_bytes=8 * GIB, usage_in_bytes=4 * GIB)
    assert available_host_memory().available == 7 * GIB


def test_version_1_reports_the_limit_of_a_hidden_ancestor(machine):
    machine.join(1, "/pod/job", "/pod/job")
    machine.group(
        ".", {"hierarchical_memory_limit": 8 * GIB}, limit_in_bytes=V1_UNLIMITED, usage_in_bytes=GIB
    )
    assert available_host_memory().available == 7 * GIB


def test_the_limit_of_an_unrelated_group_does_not_bind(machine):
    machine.join(2, "/job", "/other")
    machine.group(".", max=GIB, current=0)
    assert available_host_memory().available == 100 * GIB


@pytest.mark.parametrize(
    ("version", "files"),
    [(2, {"max": "max"}), (2, {"max": 120 * GIB}), (1, {"limit_in_bytes": V1_UNLIMITED})],
)
def test_the_machine_binds_under_a_loose_limit(machine, version, files):
    machine.join(version, "/job")
    machine.group("job", **files)
    assert available_host_memory() == (100 * GIB, "the machine's 128.00 GiB of RAM")


def test_a_system_without_cgroups(machine):
    assert available_host_memory() == (100 * GIB, "the machine's 128.00 GiB of RAM")
