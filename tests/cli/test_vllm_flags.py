import argparse
import ast
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rimuru.cli import serve, vllm_flags
from rimuru.cli.main import main
from rimuru.config import EngineConfig
from rimuru.kernels import device
from rimuru.server.settings import ServerSettings
from rimuru.speculative import SpeculativeConfig
from rimuru.text.images.settings import ImageSettings
from rimuru.utils.units import GIB
from tests.support.serving import ROOT


@pytest.mark.parametrize("name", ["glm45", "glm47"])
def test_a_launch_line_may_name_glms_parsers(launch, name):
    assert launch(
        f"m --enable-auto-tool-choice --tool-call-parser {name} --reasoning-parser glm45"
    ) == launch("m")


def test_a_launch_script_works_with_a_notice_for_each_idle_flag(launch, caplog):
    config, settings = launch(
        """--model Qwen/Qwen3-30B-A3B --max_model_len=32K --dtype half --gpu-memory-utilization 0.9 -tp 2
        --served_model_name a_b --trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes
        --reasoning-parser qwen3 --swap-space 16 --disable-log-stats --no-enable-chunked-prefill
        --media-io-kwargs '{"video": 0}' --tokenizer Qwen/Qwen3-30B-A3B --load-format Safetensors
        --no-enable-lora"""
    )
    assert config == EngineConfig(
        max_model_len=32768, dtype="float16", gpu_memory_utilization=0.9, tensor_parallel_size=2
    )
    assert settings == ServerSettings(model="Qwen/Qwen3-30B-A3B", model_names=("a_b",))
    assert len(caplog.messages) == 11 and not any("\n" in notice for notice in caplog.messages)
    assert "Ignoring --trust-remote-code: a checkpoint's code is never run" in caplog.messages


@pytest.mark.parametrize(("text", "count"), [("32k", 32_000), ("1.5K", 1536), ("auto", None), ("-1", None)])
def test_a_length_reads_as_in_vllm(launch, text, count):
    assert launch(f"--model=m --max-model-len {text}")[0].max_model_len == count


def test_a_limit_of_no_images_leaves_the_tower_out(launch):
    assert [launch(f"m --limit-mm-per-prompt.image {n}")[0].language_model_only for n in (0, 1)] == [
        True,
        False,
    ]


def test_flags_that_would_change_results_are_refused_together(launch, capsys):
    flags = "--enable-lora --lora-modules a=b c=d --tokenizer other --load-format dummy --ssl-keyfile k"
    assert launch(f"m --swap-space 4 {flags}") is None
    (line,) = capsys.readouterr().err.splitlines()
    assert all(f"{flag} is refused" in line for flag in flags.split() if flag.startswith("--"))
    assert "or give auto or safetensors" in line and "--swap-space" not in line


def test_every_setting_of_the_api_has_a_flag(launch):
    expected = ServerSettings(
        model="m",
        model_names=("a", "b"),
        api_keys=("k1", "k2", "k3"),
        api_key_file=Path("keys"),
        chat_template="t.jinja",
        default_chat_template_kwargs={"enable_thinking": False},
        generation_config="vllm",
        override_generation_config={"top_k": 5},
        images=ImageSettings(
            allowed_media_domains=("a", "b"),
            limit_mm_per_prompt={"image": 0},
            mm_processor_kwargs={"max_pixels": 9},
        ),
        max_queued_requests=7,
        shutdown_timeout=0,
        health_timeout=1.5,
        enable_sleep_mode=True,
        sleep_idle_seconds=60,
        enable_log_requests=False,
        root_path="/llm",
        allowed_hosts=("a.example", "b", "c"),
        allowed_origins=("*",),
        allowed_methods=("GET",),
        allowed_headers=(),
        allow_credentials=True,
    )
    _, settings = launch(
        """m --served-model-name a b --api-key k1 k2 --api-key k3 --chat-template t.jinja
        --default-chat-template-kwargs '{"enable_thinking": false}' --generation-config vllm
        --override-generation-config '{"top_k": 5}' --max-queued-requests 7 --shutdown-timeout 0
        --health-timeout 1.5 --disable-log-requests --allowed-origins '["*"]' --allowed-methods '["GET"]'
        --allowed-headers [] --allow-credentials --root-path llm/ --allowed-hosts '["A.example"]' b,c
        --enable-sleep-mode --sleep-idle-seconds 60 --api-key-file keys --allowed-media-domains a B
        --limit-mm-per-prompt '{"image": 0}' --mm-processor-kwargs.max_pixels 9"""
    )
    defaults = vars(launch("other")[1])
    assert settings == expected
    assert all(getattr(expected, name) != value for name, value in defaults.items())


def test_the_key_may_come_from_the_environment_and_is_never_empty(launch):
    os.environ["VLLM_API_KEY"] = "quiet"
    assert (launch("m")[1].api_keys, launch("m --api-key loud")[1].api_keys) == (("quiet",), ("loud",))
    assert launch("m --api-key ''") is None


def test_the_hub_s_settings_reach_the_engine_s_process(launch):
    assert launch("m --download-dir models --hf-token t")
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("models", "t")


def test_a_share_of_the_card_becomes_the_cap(monkeypatch, caplog):
    config = EngineConfig(gpu_memory_utilization=0.75, device="cpu")
    assert device.with_cap_in_bytes(config).device_memory is None
    assert "Ignoring --gpu-memory-utilization" in caplog.text
    monkeypatch.setattr(device, "choose_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=24 * GIB))
    assert device.with_cap_in_bytes(config).device_memory == 18 * GIB


@pytest.mark.parametrize("share", ["0", "90", "nan", "0.9 --device-memory 1GiB"])
def test_a_bad_share_is_refused(launch, capsys, share):
    assert launch(f"m --gpu-memory-utilization {share}") is None
    assert "--gpu-memory-utilization" in capsys.readouterr().err


def test_the_bench_takes_no_key(capsys):
    assert main(["bench", "standin:qwen3-30b-a3b", "--api-key", "k"]) == 1
    assert "drop --api-key" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "ours"),
    [
        ("-t 2", "--cpu-threads"),
        ("-c 512", "--max-model-len"),
        ("-np 4", "--max-num-seqs"),
        ("-n 9", "max_new"),
    ],
)
def test_a_flag_of_llama_cpp_names_ours(launch, capsys, flag, ours):
    assert launch(f"m {flag}") is None
    assert ours in capsys.readouterr().err


@pytest.mark.parametrize("model", ["-m a/b:Q4_K_M", "-hf a/b:Q4_K_M", "--hf-repo=a/b:Q4_K_M"])
def test_a_line_for_llama_server_starts(launch, caplog, model):
    assert launch(f"-fa on {model} -cmoe --moe-cache-mib 9000 --no-mmap") == launch("a/b:Q4_K_M")
    assert len(caplog.messages) == 4


@pytest.mark.parametrize(
    "line", ["serve m -d 2", "serve m -hff a", "serve m -ts 1", "plan m -t 2", "bench m -e"]
)
def test_no_flag_is_read_as_another(launch, capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert f"unrecognized arguments: {line.partition(' m ')[2]}" in capsys.readouterr().err


def test_a_pasted_line_s_harmless_flags_stop_nothing(launch, caplog):
    config, settings = launch(
        """m -q awq --moe-backend triton --safetensors-load-strategy lazy --speculative-config.method ngram
        --speculative_config.num_speculative_tokens=3 -cc.cudagraph_mode=PIECEWISE -O3 -ngl 99 --nnodes 1
        --cudagraph-capture-sizes 1 2 4 --structured-outputs-config.backend xgrammar --max-num-queued-reqs 9
        --hf-token"""
    )
    own = EngineConfig(quantization="awq", speculative_config=SpeculativeConfig("ngram", 3))
    assert (config, settings.max_queued_requests) == (own, 9)
    assert len(caplog.messages) == 8 and "HF_TOKEN" not in os.environ


@pytest.mark.parametrize(
    ("flags", "expected", "notices"),
    [
        ("""-sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", ("mtp", 2), []),
        ("--spec-method mtp --spec-tokens 1", ("mtp", 1), []),
        (
            """-sc '{"model": "[ngram]", "prompt_lookup_max": 4, "method": null}'""",
            ("ngram", None, None, 4),
            [],
        ),
        (
            "--spec-tokens 9 --speculative-config.enforce_eager true",
            (None, 7),
            ["at most 7", "enforce_eager"],
        ),
        ("""-sc '{"method": "eagle3", "model": "a/b", "num_speculative_tokens": 3}'""", None, ["'a/b'"]),
        ("--spec-method suffix", None, ["'suffix'"]),
    ],
)
def test_speculative_configs(launch, caplog, flags, expected, notices):
    config, _ = launch(f"m {flags}")
    assert config.speculative_config == (expected and SpeculativeConfig(*expected))
    assert all(words in message for words, message in zip(notices, caplog.messages, strict=True))


def test_dotted_forms_build_one_object(launch):
    flag = "--default-chat-template-kwargs"
    _, settings = launch(
        f"""m {flag} '{{"a": {{"b": 1}}}}' {flag}.a.c_d=1.5 {flag}.enable_thinking false {flag}.e+ x,y
        {flag}.f text --api-key=-a.b"""
    )
    expected = {"a": {"b": 1, "c_d": 1.5}, "enable_thinking": False, "e": ["x", "y"], "f": "text"}
    assert (settings.default_chat_template_kwargs, settings.api_keys) == (expected, ("-a.b",))


@pytest.mark.parametrize("flag", ["--structured-outputs-config.enable_in_reasoning true", "--nnodes 2"])
def test_only_the_harmless_values_of_a_refused_flag_pass(launch, capsys, flag):
    assert launch(f"m {flag}") is None
    assert "is refused, since" in capsys.readouterr().err


def vllm_s_flags(package):
    """Each spelling, and whether it is a switch, where its source makes that plain."""
    for name in ("engine/arg_utils.py", "entrypoints/common/cli_args.py"):
        for node in ast.walk(ast.parse((package / name).read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
                yield from ((each.value, None) for each in node.args if isinstance(each, ast.Constant))
            elif isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs"):
                for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                    yield f"--{field.target.id.replace('_', '-')}", ast.unparse(field.annotation) == "bool"


@pytest.mark.skipif("VLLM_SOURCE" not in os.environ, reason="set VLLM_SOURCE to vLLM's unpacked package")
def test_every_flag_of_vllm_is_known():
    serve.add_arguments(parser := argparse.ArgumentParser())
    ours, theirs = parser._option_string_actions, dict(vllm_s_flags(Path(os.environ["VLLM_SOURCE"])))
    assert len(theirs) > 300 and theirs.keys() - ours.keys() == {"model_tag"}
    assert [
        flag
        for flag, is_switch in theirs.items()
        if is_switch not in (None, flag in ours and ours[flag].nargs == 0)
    ] == []


def test_the_manual_has_each_kind_of_flag_under_its_fate():
    ignored, refused = (ROOT / "docs/vllm.md").read_text().split("| Ignored |")[1].split("| Refused |")
    for entries, table in ((vllm_flags.IGNORED, ignored), (vllm_flags.REFUSED, refused)):
        listed = set(re.findall(r"`(-[\w-]+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))))
        kinds = [set(re.findall(r"-[\w-]+", entry.flags)) for entry in entries]
        assert all(listed & kind for kind in kinds) and listed <= set().union(*kinds)
