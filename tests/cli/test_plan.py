import json
import re
import subprocess
import sys

import pytest

from rimuru.cli.main import build_parser, main
from rimuru.plan import machines, report, routing
from rimuru.utils.units import GIB, MIB
from tests.support.serving import ROOT

QWEN = "standin:qwen3-30b-a3b"
CONFIG = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(report, "_REQUESTS", (16,))
    monkeypatch.setattr(routing, "_LOGITS_PER_STEP", 1024)

    def run(*arguments):
        status = main(["plan", *arguments, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["fits"] else 1)
        return result

    return run


def speed(result):
    return result["decode"][0]["tokens_per_second"]


def test_a_config_is_enough_and_torch_is_not_needed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    program = "import sys; sys.modules['torch'] = None; from rimuru.cli.main import main; sys.exit(main())"
    arguments = ["plan", str(tmp_path), "--device-memory", "2GiB", "--card", "RTX-4090"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in (
        "32 of 32 (100%)",
        "4,096 tokens, the model's limit",
        "A prompt of 4,095",
        "stand-in recipe",
    ):
        assert text in result.stdout
    assert re.search(r"rtx-4090: .* specification, not measured", result.stdout)
    assert re.findall(r"^ +(\d+) ", result.stdout, re.MULTILINE) == ["1", "4", "16", "64", "256"]


def test_overrides_change_the_model_that_is_planned(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    overrides = "--hf-overrides", json.dumps({"rope_scaling": yarn})
    assert plan(str(tmp_path), "--device-memory", "2GiB", *overrides)["longest_context"] == 16384


def test_memory_adds_up_and_follows_the_formats(plan):
    plain = plan(QWEN, "--device-memory", "24GiB", "--expert-packing", "off")
    assert 24 * GIB - 9 * MIB < sum(plain["gpu_bytes"].values()) <= 24 * GIB
    assert plain["experts"]["resident"] == plain["gpu_bytes"]["pool"] // (9 * MIB)
    assert plain["pool_tokens"] == (plain["experts"]["resident"] - 128) * 96
    assert plain["host_bytes"]["experts"] == 54 * GIB
    small = plan(QWEN, "--device-memory", "24GiB", "--quantization", "int4", "--kv-cache-dtype", "fp8")
    assert small["experts"]["resident"] == 6144
    assert small["pool_tokens"] > 1.9 * plain["pool_tokens"]
    assert speed(small) > 5 * speed(plain)


def test_short_ram_keeps_as_many_experts_on_the_gpu_as_the_server_does(plan):
    result = plan("standin:gpt-oss-120b", "--device-memory", "16GiB", "--host-memory", "56GiB")
    assert result["experts"]["permanent"] == 802  # as the server logged on an H100
    assert result["host_bytes"]["machine"] <= 56 * GIB
    assert result["longest_context"] == result["pool_tokens"] == result["prefill"][-1]["tokens"] + 1


@pytest.mark.parametrize(("ranks", "least_mib"), [("1", 2048), ("2", 3584)])
def test_the_server_s_own_processes_need_ram_when_every_weight_is_on_the_gpu(plan, ranks, least_mib):
    def under(mib):
        return plan("standin:gpt-oss-20b", "-tp", ranks, "--host-memory", f"{mib}MiB")

    assert "not enough host RAM for the server" in under(least_mib - 1)["reason"]
    host = under(least_mib)["host_bytes"]
    assert host["experts"] == 0 and host["server"] == host["machine"] == least_mib << 20


def test_a_plan_over_the_disk_says_what_that_costs_and_what_would_avoid_it(plan):
    flags = (QWEN, "--device-memory", "16GiB", "--host-memory")
    result = plan(*flags, "32GiB")
    disk, text = result["disk"], report.as_text(result)
    assert result["host_bytes"]["machine"] <= 32 * GIB
    assert speed(plan(*flags, "32GiB", "--disk", "nvme3")) < 0.8 * speed(result)
    ample = plan(*flags, f"{disk['with_more_ram']['ram_bytes']}B")
    assert ample["disk"] is None and ample["longest_context"] >= 8192
    assert speed(ample) > disk["with_more_ram"]["tokens_per_second"] > speed(result) / 16
    assert speed(ample) > 2 * speed(result)
    assert "of RAM it needs no disk" in text and f"{QWEN} -q int8" in text
    manual = (ROOT / "docs/planning.md").read_text()
    assert [key for key in disk if f"`{key}`" not in manual] == []


def test_drafts_are_estimated_only_for_a_head_that_would_be_loaded(plan):
    flags = "standin:qwen3.5-35b-a3b-int4+mtp80", "--device-memory", "16GiB"
    result = plan(*flags)
    best = result["speculation"]
    assert best["acceptance"] == 0.8 and best["drafts"] > 1 and best["speedup"] > 1.1
    assert f"acceptance of 80%: {best['tokens_per_second']:,.0f} tok/s" in report.as_text(result)
    manual = (ROOT / "docs/planning.md").read_text()
    assert [key for key in best if f"`{key}`" not in manual] == []
    without = plan(*flags, "--no-speculation")
    assert without["speculation"] is None and "drafts" not in report.as_text(without)


def test_no_drafts_are_best_where_misses_take_most_of_a_step(plan):
    result = plan("standin:qwen3.5-35b-a3b+mtp80", "--device-memory", "8GiB", "--cpu", "ddr4")
    assert (result["speculation"]["drafts"], result["speculation"]["speedup"]) == (0, 1)
    assert "no faster" in report.as_text(result)


def test_requests_beyond_the_pool_wait(plan):
    (row,) = plan("standin:qwen3.5-35b-a3b", "--device-memory", "7GiB")["decode"]
    assert 0 < row["running"] < row["requests"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--device-memory 4GiB", "not enough GPU memory: .* raise --device-memory"),
        ("--device-memory 16GiB --host-memory 32GiB --disk 0.4", "reads only 0.40 GB/s"),
        ("--device-memory 16GiB --host-memory 10GiB", "must stay on the GPU alone; with more RAM"),
        ("--device-memory 16GiB --card rtx-3060", "the card can give this process 11.50 GiB"),
        ("--host-memory 1MiB", "not enough host RAM"),
    ],
)
def test_what_does_not_fit_says_why(plan, flags, reason):
    result = plan(QWEN, *flags.split())
    assert not result["fits"] and "decode" not in result
    assert re.search(reason, report.as_text(result))


@pytest.mark.parametrize(
    "flags", ["--device-memory 16GiB --host-memory 10GiB", "--host-memory 1MiB", "--device-memory 4GiB"]
)
def test_every_flag_that_a_plan_advises_is_one_that_it_takes(plan, capsys, flags):
    advised = set(re.findall(r"--[a-z-]+", plan(QWEN, *flags.split())["reason"]))
    with pytest.raises(SystemExit):
        main(["plan", "--help"])
    assert advised and advised <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


def test_a_plan_follows_the_policy_that_it_is_given(plan):
    fixed = plan(QWEN, "--device-memory", "32GiB", "--memory-policy", "fixed", "--resident-experts", "1000")
    assert {row["resident_experts"] for row in fixed["decode"]} == {fixed["experts"]["resident"]} == {1000}


def test_each_part_of_the_machine_counts(plan):
    flags = (QWEN, "--device-memory", "16GiB")
    default = speed(plan(*flags))
    for slower in ("--card 300,20", "--bus pcie3", "--bus 12.5", "--cpu ddr4", "--cpu 40", "--cpu-threads 0"):
        assert speed(plan(*flags, *slower.split())) < 0.97 * default, slower


@pytest.mark.parametrize(
    "flags", ["--card 900", "--card a,b", "--bus 0", "--bus nan", "--cpu 1e9", "--cpu 1,2"]
)
def test_an_unknown_part_is_refused_with_the_choices(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", QWEN, *flags.split()])
    assert "or figures as GB/s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--card 900,100", "add --device-memory"),
        ("--plot pool.png", "add --workload"),
        ("--workload tide --plot pool.txt", "name a .png"),
        ("--workload tide --plot absent/pool.png", "a folder that exists"),
        ("--workload tidal", "give tide, or"),
        ("--quantization int3", "give one of int8"),
        ("--kv-cache-dtype int4", "use one of auto"),
        ("--cpu-threads -1", "from 0 to 1024"),
    ],
)
def test_a_bad_setting_is_an_error_and_not_a_plan(capsys, flags, message):
    assert main(["plan", QWEN, *flags.split()]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.fixture
def trace(tmp_path):
    records = [
        {"timestamp": 2000 * n, "input_length": size, "output_length": 3}
        for n, size in enumerate((2, 50000, 2))
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    return str(path)


def test_a_trace_is_simulated_and_drawn(plan, trace, tmp_path):
    result = plan(
        "standin:tiny", "--device-memory", "2GiB", "--workload", trace, "--plot", str(tmp_path / "pool.svg")
    )
    (phase,) = result["workload"]["phases"]
    assert (phase["output_tokens"], phase["seconds"]) == (6, pytest.approx(4, abs=0.1))
    assert "3 requests in 4.0 s, 1 refused as too long" in report.as_text(result)
    assert "<!-- experts -->" in (tmp_path / "pool.svg").read_text()


def test_the_speeds_leave_room_for_prefixes_only_where_the_host_tier_is_small(plan):
    flags = QWEN, "--device-memory", "24GiB"
    ample, bare = plan(*flags), plan(*flags, "--kv-offloading-size", "0")
    assert ample["prefix_bytes"] == 0
    assert bare["prefix_bytes"] == pytest.approx(0.15 * bare["gpu_bytes"]["pool"])
    lost = ample["decode"][0]["resident_experts"] - bare["decode"][0]["resident_experts"]
    assert lost * bare["pages"]["expert_bytes"] == pytest.approx(bare["prefix_bytes"], rel=0.05)
    assert ["Prefixes " in report.as_text(each) for each in (ample, bare)] == [False, True]


def test_every_flag_preset_and_key_is_in_the_manual(plan, trace):
    def keys(value):
        if isinstance(value, dict):
            return [*value, *keys(list(value.values()))]
        return [key for item in value for key in keys(item)] if isinstance(value, list) else []

    manual = (ROOT / "docs/planning.md").read_text()
    options = set(vars(build_parser().parse_args(["plan", QWEN]))) - {"command", "model"}
    names = [f"--{name.replace('_', '-')}" for name in options]
    names += [
        *machines.CARDS,
        *machines.BUSES,
        *machines.CPUS,
        *machines.DISKS,
        *keys(plan("standin:tiny", "--device-memory", "2GiB", "--workload", trace)),
    ]
    assert [name for name in names if f"`{name}" not in manual] == []


def test_each_further_card_brings_memory_and_a_bus_but_costs_collectives(plan):
    flags = "--card", "rtx-4090", "--cpu", "server", "--expert-packing", "off"
    one, two, four = (plan(QWEN, *flags, "-tp", str(n)) for n in (1, 2, 4))
    assert two["pages"]["expert_bytes"] == one["pages"]["expert_bytes"] // 2
    assert two["host_bytes"]["experts"] == one["host_bytes"]["experts"]
    assert one["experts"]["resident"] < 0.55 * two["experts"]["resident"]
    assert speed(one) < speed(two) < speed(four)
    shares = [each["decode"][0]["collectives_share"] for each in (one, two, four)]
    assert 0 == shares[0] < shares[1] < shares[2] < 1
    assert "use one of 1, 2, 4, 8" in plan(QWEN, "-tp", "3")["reason"]


def test_a_target_lowers_how_many_requests_run(plan):
    (row,) = plan(QWEN, "--device-memory", "24GiB", "--target-tpot-ms", "30")["decode"]
    assert 1 < row["running"] < 16 and row["running"] / row["tokens_per_second"] < 0.03
