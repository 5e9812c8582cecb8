import dataclasses
import json
import re
import shlex
from types import SimpleNamespace

import pynvml
import pytest
import torch

from rimuru.bench import rate_probe
from rimuru.bench.rates import ProbedRates
from rimuru.cli.main import main
from rimuru.doctor import checks, probe
from rimuru.doctor.checks import CardCheck, Findings
from rimuru.doctor.report import Host, report
from rimuru.kernels import pinned
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB, MIB
from tests.support.lanes import needs_native

CARD = CardCheck(0, "RTX 4090", (8, 9), 24 * GIB, 24 * GIB, generation=4, lanes=16, most_lanes=16)
RATES = ProbedRates("RTX 4090", 6, 25e9, 55e9, 20e9, 40e9, 900e9)
SOUND = Findings("2.11", "13.0", "580.1", [CARD], CARD, "avx2", 2 * GIB, RATES, 160e12, [], True)
HOST = Host(8, 1.0, 64 * GIB, 60 * GIB, 56 * GIB, None, has_huge_pages=True, has_compiler=True)


def planned_machine(text, capsys):
    """Runs the report's last line."""
    main([*shlex.split(text.splitlines()[-1].replace("MODEL", "standin:qwen3-30b-a3b"))[1:], "--json"])
    return json.loads(capsys.readouterr().out)["machine"]


def changes(found=None, card=None, host=None):
    findings = dataclasses.replace(SOUND, chosen=dataclasses.replace(CARD, **card or {}))
    text = report(dataclasses.replace(findings, **found or {}), dataclasses.replace(HOST, **host or {}))
    return re.findall(r"(?m)^- (.*)", text)


@needs_native
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_this_machine_s_rates_reach_the_planner(device, capsys, monkeypatch):
    monkeypatch.setattr(checks, "PROBE_SECONDS", 300)
    status, text = main(["doctor", "--device", device]), capsys.readouterr().out
    assert status == 0, text
    machine = planned_machine(text, capsys)
    given = {part for part in ("card", "bus", "cpu") if machine[part]["source"] == "given"}
    assert given == ({"cpu"} if device == "cpu" else {"card", "bus", "cpu"})
    assert ("a trial of" in text) == (device == "cuda")


def test_a_sound_machine_needs_no_change_and_is_planned_as_measured(capsys):
    text = report(SOUND, HOST)
    assert "Nothing to change" in text
    machine = planned_machine(text, capsys)
    assert [machine[part]["rate"] for part in ("card", "bus")] == [900e9, 25e9]
    assert "--cpu 60.0 " in text  # with the bus
    assert (machine["card"]["flops"], machine["cpu"]["threads"]) == (160e12, 6)
    assert changes(host={"lock_limit": 8 * MIB}) == []  # the trial went past it


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"card": {"lanes": 4}}, "wider slot"),
        ({"card": {"generation": 5}}, "25.0 GB/s of its link's 63.0 GB/s"),
        ({"card": {"free_bytes": 20 * GIB}}, "hold 4.00 GiB"),
        ({"host": {"lock_limit": 8 * GIB}}, "ulimit -l"),
        ({"host": {"has_huge_pages": False}}, "madvise"),
        ({"host": {"has_compiler": False}}, "install gcc"),
        ({"host": {"available_bytes": 32 * GIB}}, "keep 32.00 GiB of RAM"),
        ({"host": {"busy_percent": 90}}, "90% busy"),
        ({"found": {"disk_rate": 0.2e9}}, "on an SSD"),
        ({"found": {"instruction_set": "portable"}}, "--cpu-threads 0"),
        ({"found": {"cards": [], "chosen": None, "driver": None}}, "install NVIDIA's driver"),
        ({"found": {"cards": [], "chosen": None, "cuda": None}}, "install a CUDA build"),
        ({"found": {"cards": [], "chosen": None}}, "driver 580.1 supports CUDA 13.0"),
    ],
)
def test_each_fault_gets_its_remedy_and_no_other(fault, remedy):
    (change,) = changes(**fault)
    assert remedy in change


@pytest.mark.parametrize(
    ("free_on_card", "free_ram", "refusal", "measured", "obstacle"),
    [
        (20 * GIB, 60 * GIB, None, [("cuda:0", 2 * GIB)], ""),
        (20 * GIB, 3 * GIB, None, [("cuda:0", 512 * MIB)], ""),
        (20 * GIB, GIB, None, [], "Only 1.00 GiB of RAM"),
        (GIB, 60 * GIB, None, [("cpu", 2 * GIB)], "Only 1.00 GiB of cuda:0"),
        (20 * GIB, 60 * GIB, "out of memory", [("cpu", 2 * GIB)], "ulimit -l unlimited"),
    ],
)
@needs_native
def test_the_probe_takes_only_what_is_spare(monkeypatch, free_on_card, free_ram, refusal, measured, obstacle):
    properties = SimpleNamespace(name="RTX 4090", major=8, minor=9, total_memory=24 * GIB, uuid="0")
    for owner, answers in {
        torch.cuda: {
            "is_available": True,
            "device_count": 1,
            "get_device_properties": properties,
            "get_device_capability": (8, 9),
            "set_device": None,
        },
        pynvml: {
            "nvmlInit": None,
            "nvmlSystemGetDriverVersion": "580.1",
            "nvmlDeviceGetHandleByUUID": None,
            "nvmlDeviceGetMemoryInfo": SimpleNamespace(free=free_on_card),
            "nvmlDeviceGetMaxPcieLinkGeneration": 4,
            "nvmlDeviceGetCurrPcieLinkWidth": 16,
            "nvmlDeviceGetMaxPcieLinkWidth": 16,
        },
        pinned: {"_register": refusal},
        pinned.HostBuffer: {"close": None},
        probe: {"available_host_memory": HostMemory(free_ram, ""), "_flops": 160e12},
    }.items():
        for name, answer in answers.items():
            monkeypatch.setattr(owner, name, lambda *_, answer=answer: answer)
    calls = []
    monkeypatch.setattr(rate_probe, "probe", lambda *arguments: calls.append(arguments) or RATES)
    *_, found = probe.probe("auto")
    assert (calls, found.cards) == (measured, [dataclasses.replace(CARD, free_bytes=free_on_card)])
    assert [obstacle in each for each in found.obstacles] == [True] * bool(obstacle)


def test_the_disk_is_measured_on_the_largest_download_and_reaches_the_planner(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(probe.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(probe, "_LEAST_DISK_TRIAL", MIB)
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir(parents=True)
    (blobs / "small").write_bytes(b"{}")
    assert probe._disk_rate() is None and "holds no download" in report(SOUND, HOST)
    (blobs / "large").write_bytes(bytes(3 * MIB + 1))
    assert probe._disk_rate() > 0
    text = report(dataclasses.replace(SOUND, disk_rate=3.2e9), HOST)
    assert planned_machine(text, capsys)["disk"]["rate"] == 3.2e9


def test_a_probe_that_takes_too_long_is_stopped_and_the_rest_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(checks, "PROBE_SECONDS", 0.01)
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "The probe was stopped after 0.01 s" in text
    assert re.search(r"(?m)^RAM +\d", text)
    assert "kernel: not examined" in text and "none" not in text


@needs_native
def test_a_wrong_instruction_set_is_named_without_a_traceback(capfd, monkeypatch):
    monkeypatch.setattr(checks, "PROBE_SECONDS", 300)
    monkeypatch.setenv("RIMURU_INSTRUCTION_SET", "sse")
    assert main(["doctor"]) == 1
    errors = capfd.readouterr().err
    assert "rimuru: error: RIMURU_INSTRUCTION_SET is 'sse'" in errors and "Traceback" not in errors
