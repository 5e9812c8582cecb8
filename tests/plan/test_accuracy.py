"""benchmarks/plan_accuracy.py, on a part of a real result."""

from pathlib import Path

import pytest

from benchmarks.plan_accuracy import compare, machine_of
from rimuru.plan.machines import GB, Machine
from rimuru.utils.units import GIB

RATES = {
    "cpu_threads": 14,
    "bus": 45.8 * GB,
    "cpu": 73.6 * GB,
    "bus_beside_cpu": 34.5 * GB,
    "cpu_beside_bus": 53.1 * GB,
    "device_memory": 4163 * GB,
}


def test_a_result_is_compared_on_its_own_hosts_rates_if_it_has_them():
    rates = machine_of({"rates": RATES}).rates(14)
    plain = rates.gpu_read, rates.bus, rates.cpu_read, rates.host_read
    assert [rate / GB for rate in plain] == pytest.approx([4163, 45.8, 73.6, 87.6])
    assert machine_of({"rates": None}) == machine_of({"rates": {"cpu": 9 * GB}}) == Machine()


def test_each_case_is_compared_with_the_prefixes_that_it_had(capsys):
    def case(prefixes):
        return {
            "case": "decode-16",
            "figure": 348,
            "step": {"expert_uses": {"resident": 2203, "fetch": 521, "cpu": 315}},
            "pool_bytes": {"experts": (9.6 - prefixes) * GIB, "prefix": prefixes * GIB},
        }

    result = {
        "model": "standin:qwen3-30b-a3b-q4_k_m",
        "serve_flags": ["--device-memory", "12GiB", "--kv-offloading-size", "0"],
        "peaks": {"host_bytes": 19 * GIB},
        "cases": [case(1.31), case(0)],
    }
    compare(Path("run.json"), result, Machine())
    held, none = (float(line.split()[-3]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert held == pytest.approx(836, rel=0.1)
    assert none < 0.75 * held
