"""`rimuru bench` as a user runs it."""

import json
import os
import random
import socket
from itertools import pairwise

import psutil
import pytest

from rimuru.bench import cases
from rimuru.bench.errors import BenchError
from rimuru.cli import engine_flags
from rimuru.errors import RimuruError
from rimuru.kernels import native
from rimuru.utils.units import MIB
from tests.support.mock_stream_server import USES_A_STEP, VOCAB_SIZE, MockServer


def shapes(server):
    """(prompt, reply) lengths of the requests after the warm-up."""
    return [(len(request["prompt"]), request["max_tokens"]) for request in server.requests[17:]]


def test_the_cases_send_the_fixed_workloads(bench, capsys):
    with MockServer() as server:
        status, result = bench("--url", server.url + "/v1/", "--cases", "decode-1, Prefill-100,prefill-9000")
    assert shapes(server) == [(256, 256)] * 8 + [(100, 1)] * 5 + [(9000, 1)]
    for request in server.requests:
        assert (request["model"], request["temperature"], request["ignore_eos"]) == ("served", 0, True)
        assert all((token + 1) % VOCAB_SIZE == after for token, after in pairwise(request["prompt"][1:]))
    assert len({request["prompt"][0] for request in server.requests}) == len(server.requests)

    assert (status, result["version"], result["finished"], result["tokens_checked"]) == (0, 1, True, True)
    decode, short, _ = result["cases"]
    assert decode["figure"] == pytest.approx(sum(decode["runs"]) / 8)
    assert (decode["step"]["count"], decode["step"]["expert_uses"]) == (80, USES_A_STEP)
    assert short["figure"] == sorted(short["runs"])[2] == 100 / short["ttft_seconds"]
    assert "misses 3.0 of 8.0 uses a step: fetch 2.0, cpu 1.0, stream 0.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("count", "flags", "reply"), [(16, [], 256), (256, [], 48), (1, ["--decode-steps", "32"], 33)]
)
def test_all_of_a_decode_cases_requests_are_open_at_once(bench, count, flags, reply):
    with MockServer(together=count) as server:
        status, result = bench("--url", server.url, "--cases", f"decode-{count}", *flags)
    assert (status, shapes(server)) == (0, [(256, reply)] * count)
    (case,) = result["cases"]
    assert case["step"]["wall_ms"] == pytest.approx(1000 * count / case["figure"])


def test_the_agent_case_samples_after_a_long_prompt(bench):
    with MockServer() as server:
        server.longest_prompt = 32_000
        status, result = bench("--url", server.url, "--cases", "Agent")
    assert (status, shapes(server)) == (0, [(32_000, 256)])
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1}
    assert server.requests[-1].items() >= sampling.items()
    (case,) = result["cases"]
    assert (case["case"], case["unit"], case["runs"]) == ("agent", "tok/s", [case["figure"]])
    assert case["step"]["wall_ms"] == pytest.approx(1000 / case["figure"])


def test_a_context_case_decodes_greedily_after_its_prompt(bench):
    with MockServer() as server:
        status, result = bench("--url", server.url, "--cases", "context-700")
    assert (status, shapes(server), server.requests[-1]["temperature"]) == (0, [(700, 256)], 0)
    assert [(case["case"], case["unit"]) for case in result["cases"]] == [("context-700", "tok/s")]


def test_a_pause_case_sends_its_prompt_among_eight_streams(bench):
    with MockServer(together=8) as server:
        status, result = bench("--url", server.url, "--cases", "pause-3000")
    assert shapes(server)[:9] == [(256, 2048)] * 8 + [(3000, 1)]
    assert (status, result["cases"][0]["unit"]) == (0, "s")


def test_a_cases_prompts_are_the_same_in_every_run(bench):
    prompts = []
    for names in ("prefill-9", "prefill-5,prefill-9"):
        with MockServer() as server:
            bench("--url", server.url, "--cases", names)
        prompts.append([request["prompt"][1:] for request in server.requests[-5:]])
    assert prompts[0] == prompts[1]


@pytest.fixture
def no_settling(monkeypatch):
    monkeypatch.setattr(cases, "_SETTLE_SECONDS", 0)


def test_a_prefix_case_times_three_continuations_of_one_prompt(bench, no_settling, capsys):
    with MockServer() as server:
        status, result = bench("--url", server.url, "--cases", "prefix-3000")
    assert (status, shapes(server)) == (0, [(3000, 1)] + [(3100, 1)] * 3)
    (case,) = result["cases"]
    assert (case["figure"], case["unit"], case["limit"]) == (sorted(case["runs"])[1], "s", None)
    # The mock's prefixes grow by 10 KiB a scrape, and a request lies between two scrapes.
    assert case["prefix"] == [{"cached_tokens": 3000, "pool_bytes": n * 10240} for n in (1, 3, 5)]
    assert "cached tokens 3,000 | prefixes in the pool just before: 30" in capsys.readouterr().out


def test_what_a_server_does_not_say_of_its_cache_is_not_made_up(bench, no_settling):
    with MockServer(metrics=False) as server:
        server.cached = lambda prompt: None
        _, result = bench("--url", server.url, "--cases", "prefix-9")
    assert result["cases"][0]["prefix"] == [{"cached_tokens": None, "pool_bytes": None}] * 3


def test_no_prompt_repeats_even_in_a_second_run_on_one_server(bench, monkeypatch):
    entropy = random.Random(0)
    monkeypatch.setattr(random, "SystemRandom", lambda: entropy)
    with MockServer() as server:
        for _ in range(2):
            assert bench("--url", server.url, "--cases", "prefill-50,decode-4,prefill-50")[0] == 0
    assert len({tuple(request["prompt"][:2]) for request in server.requests}) == len(server.requests)


def test_a_prefill_that_came_from_the_cache_gives_no_figure(bench):
    with MockServer() as server:
        server.cached = lambda prompt: len(prompt) - 1
        status, result = bench("--url", server.url, "--cases", "prefill-50")
    assert status == 1
    assert "had 49 tokens of a new prompt cached" in result["cases"][0]["error"]


def test_a_wrong_token_ends_the_run_and_keeps_the_cases_before_it(bench, output):
    def edit(words):
        return [*words[:100], " t9999", *words[101:]] if len(words) == 256 else words

    with MockServer(edit) as server, pytest.raises(BenchError, match=r"WRONG TOKEN.* token 101 is 't9999'"):
        bench("--url", server.url, "--cases", "prefill-8,decode-1,prefill-9")
    result = json.loads(output.read_text())
    assert [case["case"] for case in result["cases"]] == ["prefill-8"]
    assert "WRONG TOKEN" in result["error"]
    assert not result["finished"]
    assert list(output.parent.iterdir()) == [output]


def test_a_refused_case_fails_alone(bench):
    with MockServer(longest_prompt=300, metrics=False) as server:
        status, result = bench("--url", server.url, "--cases", "prefill-301,prefill-300")
    refused, served = result["cases"]
    assert (status, served["step"], len(served["runs"])) == (1, None, 5)
    assert "the prompt is too long" in refused["error"]


def test_a_stream_that_is_cut_off_ends_the_run(bench):
    with MockServer(ending=False) as server, pytest.raises(BenchError, match="before its end"):
        bench("--url", server.url)


def test_a_silent_server_ends_the_run(bench):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BenchError, match="--timeout"):
        bench("--url", f"http://127.0.0.1:{silent.getsockname()[1]}", "--timeout", "0.1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cases", "decode-0"], "decode-1 to decode-1024"),
        (["--cases", "decode-1025"], "decode-1 to decode-1024"),
        (["--cases", "decode-1,"], "separated by commas"),
        (["--cases", "encode-1"], "'encode-1'"),
        (["--decode-steps", "0"], "1 to 4096"),
        (["--timeout", "nan"], "more than 0"),
        (["--port", "8000"], "drop --host and --port"),
        (["--dtype", "int3"], "--dtype is 'int3'"),
        (["--url", "127.0.0.1"], "such as http://"),
        (["--output", "."], "another --output"),
    ],
)
def test_bad_settings_are_refused_before_a_server_starts(bench, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RimuruError, match=message):
        bench(*flags)


def test_server_flags_are_not_ignored_beside_a_url(bench):
    with MockServer() as server, pytest.raises(BenchError, match="no server is started"):
        bench("--url", server.url, "--pool-memory", "1GiB")


def test_a_server_that_cannot_start_ends_the_run(bench, capfd, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(BenchError, match="status 1 before it was ready"):
        bench()
    assert "Cannot write the model's tokenizer" in capfd.readouterr().err


def test_no_script_in_the_working_folder_is_taken_for_a_module(bench, capfd, tmp_path, monkeypatch):
    (tmp_path / "yaml.py").write_text("raise SystemExit('a script of the user')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BenchError, match="before it was ready"):
        bench("--max-queued-requests", "0")
    assert "--max-queued-requests is 0" in capfd.readouterr().err


def test_the_model_is_opened_with_the_hubs_flags(bench, monkeypatch):
    def open_source(*_):
        raise BenchError(f"{os.environ['HF_TOKEN']} into {os.environ['HF_HUB_CACHE']}")

    for name in ("HF_TOKEN", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr(engine_flags, "open_source", open_source)
    with pytest.raises(BenchError, match="hf_secret into models"):
        bench("--hf-token", "hf_secret", "--download-dir", "models", model="owner/gated")


def test_the_tiny_stand_in_is_served_checked_and_stopped(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = psutil.Process().children(recursive=True)
    packs = native.unavailable_reason() is None
    flags = ["--device", "cpu", "--pool-memory", "4MiB", "--expert-packing", "on" if packs else "off"]
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"timestamp": 0, "input_length": 20, "output_length": 6}\n' * 3)
    load = ["--trace-path", trace, "--cases", "decode-2,prefill-100,trace"]
    status, result = bench(*flags, *load, "--decode-steps", "32")
    assert (status, result["serve_flags"], result["finished"]) == (0, flags, True)
    assert psutil.Process().children(recursive=True) == before
    assert result["peaks"]["host_bytes"] > result["expert_bytes"]
    assert result["expert_bytes"] / MIB == pytest.approx(5.09 if packs else 6, abs=0.01)
    assert sum(result["cases"][1]["pool_bytes"].values()) <= 4 * MIB
    step = result["cases"][1]["step"]
    assert step["count"] == 1
    assert 0 < step["expert_uses"]["resident"] < sum(step["expert_uses"].values()) <= 64
    (phase,) = result["cases"][2]["phases"]
    assert (phase["prompt_tokens"], phase["output_tokens"], phase["server"]["preemptions"]) == (60, 18, 0)
    assert phase["server"]["steps"] >= 6


def test_only_a_result_file_is_replaced(bench, output):
    output.write_text("my notes")
    with pytest.raises(BenchError, match="is not a result file"):
        bench("--url", "http://127.0.0.1:1")
    assert output.read_text() == "my notes"


def test_an_earlier_result_stays_until_there_is_a_new_one_and_no_token_is_stored(bench, output, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    with MockServer() as server:
        bench("--url", server.url, "--cases", "prefill-8")
        output.chmod(0o600)
        server.cached = lambda prompt: len(prompt) - 1
        assert bench("--url", server.url, "--cases", "prefill-50")[1]["cases"][0]["case"] == "prefill-8"
    with MockServer() as server:
        _, result = bench("--url", server.url, "--cases", "prefill-9", "--hf-token", "hf_secret")
    assert result["cases"][0]["case"] == "prefill-9" and "hf_secret" not in output.read_text()
    assert output.stat().st_mode & 0o777 == 0o600
