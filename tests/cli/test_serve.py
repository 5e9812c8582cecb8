import dataclasses
import subprocess
import sys

import pytest

from rimuru.cli.main import build_parser, main
from rimuru.cli.serve import engine_config, open_source
from rimuru.config import EngineConfig, flag
from rimuru.errors import StartupError
from rimuru.utils.units import GIB
from tests.support.serving import ROOT


def parse(*flags):
    return build_parser().parse_args(["serve", "model", *flags])


def test_the_defaults_are_the_engines_own_on_loopback():
    args = parse()
    assert (args.host, args.port, engine_config(args)) == ("127.0.0.1", 8000, EngineConfig())


def test_every_setting_has_a_flag():
    expected = EngineConfig(
        device="cpu",
        dtype="float32",
        quantization="int8",
        kv_cache_dtype="fp8",
        host_memory=32 * GIB,
        expert_host_memory=8 * GIB,
        repack_dir="pages",
        mmproj="eyes.gguf",
        device_memory=24 * GIB,
        pool_memory=GIB,
        max_model_len=100,
        max_num_seqs=2,
        max_num_batched_tokens=3,
        memory_policy="fixed",
        resident_experts=4,
        expert_offload_limit=5,
        expert_loading="stream",
        expert_cache="adaptive",
        expert_profile="old",
        save_expert_profile="new",
        cpu_threads=0,
        kv_offloading_size=0.5,
        enforce_eager=True,
        enable_sleep_mode=True,
        seed=-1,
    )
    flags = []
    for name, value in dataclasses.asdict(expected).items():
        if value is None or value is False:  # some exclude others, and so are tried below or elsewhere
            continue
        flags += [flag(name)] if value is True else [flag(name), f"{value}{'B' * name.endswith('_memory')}"]
    assert engine_config(parse(*flags)) == expected
    assert engine_config(parse("--target-tpot-ms", "12.5")).target_tpot_ms == 12.5
    assert engine_config(parse("--language-model-only")).language_model_only


def test_prefix_caching_is_on_unless_it_is_switched_off():
    assert engine_config(parse()).enable_prefix_caching
    assert not engine_config(parse("--no-enable-prefix-caching")).enable_prefix_caching
    with pytest.raises(StartupError, match="use True or False"):
        EngineConfig(enable_prefix_caching="false")


def test_every_flag_is_in_the_manual():
    manual = (ROOT / "docs/flags.md").read_text()
    names = {*vars(parse()), *(field.name for field in dataclasses.fields(EngineConfig))} - {
        "command",
        "model",
    }
    assert [name for name in names if f"`{flag(name)}" not in manual] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "70000"], "0 to 65535"),
        (["--max-model-len", "32 k"], "such as 8192"),
        (["--device-memory", "24"], "such as 512MiB"),
        (["--max-model", "100"], "unrecognized arguments"),
        (["--hf-overrides", "{a: 1}"], "not JSON"),
        (["--hf-overrides", "[" * 100_000], "not JSON"),
        (["--hf-overrides", "[]"], "give a JSON object"),
        (["--allowed-origins", "*"], "give a JSON list"),
    ],
)
def test_a_malformed_flag_is_explained(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        parse(*flags)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype", "int4"],
        ["--served-model-name", "a\nb"],
        ["--shutdown-timeout", "nan"],
        ["--health-timeout", "0"],
        ["--allowed-origins", '["https://example.com/"]'],
        ["--allowed-headers", '["a b"]', "--allowed-origins", '["*"]'],
        ["--allow-credentials"],
        *(["--kv-offloading-size", size] for size in ("-1", "nan", "inf")),
    ],
)
def test_a_refused_setting_is_one_line(capsys, flags):
    assert main(["serve", "model", "--port", "0", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rimuru: error: ")
    assert flags[0] in line


def test_a_stand_in_is_picked_by_its_name():
    assert type(open_source("standin:qwen3-30b-a3b", None)).__name__ == "StandIn"
    with pytest.raises(StartupError, match="drop --revision"):
        open_source("standin:qwen3-30b-a3b", "main")
    with pytest.raises(StartupError, match="drop --hf-overrides"):
        open_source("standin:qwen3-30b-a3b", None, {"vocab_size": 9})


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "rimuru", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "{serve,chat,run-batch,bench," in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "fastapi", "httpx", "numpy"}
