"""`rimuru plan` without a model, for this machine, and for a model that does not fit."""

import dataclasses
import json

import pytest

from rimuru.bench.rates import ProbedRates
from rimuru.cli.main import main
from rimuru.doctor import checks
from rimuru.doctor.checks import CardCheck, Findings
from rimuru.engine.sizing import machine
from rimuru.models.registry import read_spec
from rimuru.plan import report, routing
from rimuru.plan.known import KNOWN_CONFIGS, known_editions
from rimuru.utils.host_memory import HostMemory
from rimuru.utils.units import GIB
from tests.support.serving import ROOT

CARD = CardCheck(0, "RTX 5080", (12, 0), 16 * GIB, 15 * GIB)
RATES = ProbedRates("RTX 5080", 6, 25e9, 55e9, 20e9, 40e9, 900e9)
DESKTOP = Findings(cards=[CARD], chosen=CARD, rates=RATES, flops=100e12, is_complete=True)
LAPTOP = Findings(rates=ProbedRates(cpu_threads=6, cpu=40e9), is_complete=True)
SMALL = ("--card", "rtx-5080", "--host-memory", "32GiB")
SLOW_DISK = ("--host-memory", "96GiB", "--disk", "0.2")
CONFIGS = ROOT.parent / "shared" / "models"


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(report, "_REQUESTS", (1,))
    monkeypatch.setattr(routing, "_LOGITS_PER_STEP", 1024)

    def run(*arguments, found=None, free=60 * GIB):
        memory = machine.MachineMemory(ram=64 * GIB, free=HostMemory(free, "the free RAM"))
        monkeypatch.setattr(machine, "this_machine", lambda: memory)
        monkeypatch.setattr(checks, "examine", lambda *_: found or pytest.fail("nothing is to be measured"))
        status = main(["plan", *arguments, "--json"])
        output = capsys.readouterr()
        result = json.loads(output.out or "{}")
        assert status == (0 if result.get("fits") else 1)
        return result or output.err

    return run


def listed(result):
    return {(row["model"], row["quantization"]): row for row in result["models"]}


@pytest.mark.parametrize(
    ("flags", "bus"),
    [("4090", "pcie4"), ("4060", "pcie3"), ("5090", "pcie5"), ("4090 --bus pcie3", "pcie3")],
)
def test_a_card_gets_no_faster_bus_than_it_has(plan, flags, bus):
    result = plan("standin:gpt-oss-20b", "--device-memory", "1GiB", "--card", *flags.split())
    assert result["machine"]["bus"]["name"] == bus


def test_a_bare_plan_lists_what_fits_the_measured_machine(plan):
    result = plan(found=DESKTOP)
    rows = listed(result)
    assert (result["machine"]["card"]["rate"], result["machine"]["bus"]["rate"]) == (900e9, 25e9)
    assert ("Qwen/Qwen3-Next-80B-A3B-Instruct", "int4") in rows
    assert ("Qwen/Qwen3-Next-80B-A3B-Instruct", None) not in rows
    assert ("ibm-granite/granite-3.1-1b-a400m-instruct", "int8") not in rows  # it fits whole
    assert "Qwen/Qwen3-235B-A22B" in result["too_large"]
    assert "Qwen/Qwen3-30B-A3B-GPTQ-Int4" in report.as_text(result)
    row, alone = (
        rows["openai/gpt-oss-20b", None],
        plan("standin:gpt-oss-20b", "--this-machine", found=DESKTOP),
    )
    assert row["tokens_per_second"] == pytest.approx(alone["decode"][0]["tokens_per_second"])
    assert row["longest_context"] == alone["longest_context"]
    manual = (ROOT / "docs/planning.md").read_text()
    assert [key for key in (*result, *row) if f"`{key}`" not in manual] == []


def test_without_a_gpu_speed_is_bounded_by_the_ram_and_only_free_ram_counts(plan):
    result = plan(found=LAPTOP, free=20 * GIB)
    granite = listed(result)["ibm-granite/granite-3.1-1b-a400m-instruct", None]
    assert granite["tokens_per_second"] == pytest.approx(40e9 / (2 * 429e6), rel=0.02)
    assert granite["download_bytes"] == pytest.approx(2.67e9, rel=0.01)
    assert "openai/gpt-oss-120b" in result["too_large"] and "and no GPU" in report.as_text(result)
    assert "fits, on the CPU" in report.as_text(plan("standin:tiny", "--this-machine", found=LAPTOP))


def test_a_described_machine_is_not_measured_and_a_card_goes_by_its_usual_names(plan):
    for name in ("4070 Ti", "NVIDIA GeForce RTX 4070 Ti"):
        result = plan("--card", name, "--device-memory", "1GiB")
        assert result["machine"]["card"]["name"] == "rtx-4070-ti"
        assert "No known model fits" in report.as_text(result)


def test_a_model_that_does_not_fit_is_told_a_format_that_does(plan):
    for flags in ((), ("--quantization", "int8")):
        result = plan("standin:qwen3.5-122b-a10b", "--card", "4090", *SLOW_DISK, *flags)
        assert not result["fits"] and [*listed(result)] == [("standin:qwen3.5-122b-a10b", "int4")]
        assert "standin:qwen3.5-122b-a10b -q int4" in report.as_text(result)
    assert plan("standin:qwen3.5-122b-a10b", "--card", "4090", "--host-memory", "96GiB", "-q", "int4")["fits"]
    assert "No smaller format" in report.as_text(plan("standin:gpt-oss-120b", *SMALL))


def test_a_quantised_release_is_not_told_to_be_rounded_again(plan, tmp_path):
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = KNOWN_CONFIGS["Qwen/Qwen3.5-122B-A10B"] | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = plan(str(tmp_path), "--card", "4090", *SLOW_DISK)
    assert [*listed(result)] == [("ITS-UNQUANTISED-RELEASE", "int4")]


@pytest.mark.parametrize(
    ("flags", "found", "message"),
    [
        ("", dataclasses.replace(DESKTOP, flops=None, obstacles=["The card is full"]), "The card is full"),
        ("", Findings(obstacles=["The probe was stopped"]), "describe it with --card"),
        ("-tp 2", DESKTOP, "has 1 GPUs"),
        ("-q int4", None, "--quantization is for one model"),
        ("--revision main", None, "--revision is for one model"),
        ("--hf-overrides {}", None, "--hf-overrides is for one model"),
        ("standin:tiny --this-machine --workload tide", LAPTOP, "need a GPU"),
    ],
)
def test_what_cannot_be_planned_is_an_error(plan, flags, found, message):
    assert message in plan(*flags.split(), found=found)


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")
@pytest.mark.parametrize("name", [name for name in KNOWN_CONFIGS if "granite-3.1" not in name])
def test_a_known_model_has_its_published_dimensions(name):
    for edition in known_editions(name):
        stem = edition.model.partition("/")[2].removesuffix("-Instruct").removesuffix("-it")
        file = CONFIGS / f"{stem.replace('A12B-BF16', 'A12B-FP8')}.json"  # which names no scheme
        published, ours = read_spec(json.loads(file.read_text())), edition.stored
        for facts in (lambda spec: spec.page_layouts("bfloat16"), lambda spec: spec.caches("bfloat16")):
            assert facts(ours) == facts(published)
        assert ours.dense_bytes("bfloat16") == published.dense_bytes("bfloat16")
        assert (ours.top_k, ours.max_positions) == (published.top_k, published.max_positions)
