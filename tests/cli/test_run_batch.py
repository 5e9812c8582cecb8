"""`rimuru run-batch`, with the scripted engine."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading

import httpx
import pytest

from rimuru.cli import main, serve
from rimuru.server import run
from rimuru.server.batch import job
from tests.support.scripted import ScriptedEngine, ScriptedSource, save_tokenizer, say, user
from tests.support.serving import ROOT, eventually


def chat(custom_id, text, **fields):
    body = {"messages": user(text), **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def completion(custom_id, prompt, **fields):
    return chat(custom_id, "") | {"url": "/v1/completions", "body": {"prompt": prompt, **fields}}


def content(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


class Batch:
    def __init__(self, folder):
        self.model, self.input, self.output = (
            save_tokenizer(folder),
            folder / "in.jsonl",
            folder / "out.jsonl",
        )
        self.arguments = ["run-batch", str(self.model), "-i", str(self.input), "-o", str(self.output)]

    def write(self, *lines):
        texts = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in lines)
        self.input.write_bytes(b"".join(text + b"\n" for text in texts))

    def run(self, *flags):
        return main.main([*self.arguments, *flags])

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(serve, "open_source", ScriptedSource)
    monkeypatch.setattr(serve, "open_engine", ScriptedEngine)
    for name in ("keep_torch_out", "log_to_stderr"):
        monkeypatch.setattr(serve, name, lambda *_: None)
    monkeypatch.setattr(run, "calm_collector", lambda: None)
    monkeypatch.setattr(run, "stage_listeners", [])
    return Batch(tmp_path)


def test_every_line_gets_its_result_in_order_and_a_bad_one_harms_no_other(batch, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    batch.write(
        chat("z", say("é\u2028")),
        b'{"custom_id": "cut',
        b"",
        completion("y", say("b")),
        chat("z", say("again")),
        chat("hot", "a", temperature=-1),
        chat("other", "a", model="other"),
        chat("streamed", "a", stream=True),
        chat("vectors", "a") | {"url": "/v1/embeddings"},
        chat("fault", "fault;"),
        b'{"custom_id": "caf\xe9"}',
        chat(7, "a"),
        chat("m", say("m"), max_tokens=9) | {"url": "/v1/messages"},
        chat("r", "") | {"url": "/v1/responses", "body": {"input": say("r")}},
    )
    assert batch.run("--port", "1", "--swap-space", "4") == 3
    results = batch.results()
    assert [
        (
            each["custom_id"],
            each["response"] and each["response"]["status_code"],
            (each["error"] or {}).get("line"),
        )
        for each in results
    ] == [
        ("z", 200, None),
        (None, None, 2),
        ("y", 200, None),
        (None, None, 5),
        ("hot", 400, 6),
        ("other", 404, 7),
        ("streamed", None, 8),
        ("vectors", None, 9),
        ("fault", 500, 10),
        (None, None, 11),
        (None, None, 12),
        ("m", 200, None),
        ("r", 200, None),
    ]
    assert content(results[0]) == "é\u2028"
    assert results[2]["response"]["body"]["choices"][0]["text"] == "b"
    assert results[-2]["response"]["body"]["content"][0]["text"] == "m"
    assert len({each["id"] for each in results}) == len(results)
    for words in (
        "Line 5 failed: Line 1 has the custom_id 'z'",
        "Line 6 failed: temperature",
        "Ignoring --port",
    ):
        assert words in caplog.text


def test_a_batch_that_is_killed_three_times_has_exactly_one_result_for_each_line(batch):
    names = [f"{number:02}" for number in reversed(range(40))]
    # Those that hold come last in the order of work, so no run can end before it is killed.
    lines = [chat(name, say(name).replace("say", "drip")) for name in names]
    batch.write(*lines[:20], b"bad", chat("held", "hold;"), *lines[20:])
    command = [sys.executable, "-m", "tests.support.scripted", *batch.arguments, "--max-inflight", "2"]

    def replies():
        whole = batch.output.read_bytes().split(b"\n")[:-1] if batch.output.exists() else []
        return {line for line in whole if line.endswith(b'"error":null}')}

    def has_advanced():
        return len(replies()) >= min(len(kept) + 3, len(names))

    kept = set()
    for kill in (os.kill, os.killpg, os.killpg):
        with subprocess.Popen(command, cwd=ROOT, process_group=0) as process:
            try:
                eventually(has_advanced, 120)
            finally:
                kill(process.pid, signal.SIGKILL)
        assert kept <= replies()
        kept = replies()
        with batch.output.open("ab") as file:
            file.write(min(kept)[:70])  # as if the kill had come in the middle of a write
    (batch.model / "release").touch()
    assert batch.run() == 3
    results = batch.results()
    assert [each["custom_id"] for each in results] == [*names[:20], None, "held", *names[20:]]
    assert [content(each) for each in results if each["custom_id"] in names] == names
    assert kept <= replies()  # a reply that was made again would have another request_id


def test_an_engine_that_dies_fails_no_line(batch, capsys):
    batch.write(chat("first", f"a {say('a')}"), chat("second", "crash;"), chat("third", say("c")))
    assert batch.run("--max-inflight", "1") == 1
    assert "scripted crash" in capsys.readouterr().err
    assert [each["custom_id"] for each in batch.results()] == ["first"]


def test_lines_that_begin_alike_run_together(batch):
    (batch.model / "remember").touch()
    batch.write(
        *(completion(f"{number}", f"{'xyz'[number % 3] * 50}{number} say 97;") for number in range(9))
    )
    assert batch.run("--max-inflight", "1") == 0
    usages = [each["response"]["body"]["usage"] for each in batch.results()]
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] > 50 for usage in usages) == 6


def test_lines_that_find_no_room_wait_for_it(batch):
    batch.write(
        *(completion(f"{number}", "drip 97;", n=3) for number in range(12)), completion("wide", "a", n=8)
    )
    assert batch.run("--max-queued-requests", "7") == 3
    assert [each["response"]["status_code"] for each in batch.results()] == [200] * 12 + [400]


def test_only_its_own_output_is_continued(batch, capsys):
    lines = [chat("a", say("a")), chat("b", say("b"))]
    batch.write(lines[0], chat("b", "a", temperature=-1))
    assert batch.run() == 3
    first = batch.results()[0]
    batch.write(*lines)
    assert batch.run() == 0
    assert (batch.results()[0], content(batch.results()[1])) == (first, "b")
    done = batch.output.read_bytes()
    (batch.model / "fail").write_text("Nothing that follows may load the model")

    batch.write(*reversed(lines))
    assert batch.run("--device-memory", "8GiB") == 0
    assert batch.output.read_bytes().splitlines() == done.splitlines()[::-1]

    theirs = json.dumps({"id": "batch_req_1", "custom_id": "a", "response": None, "error": {}}).encode()
    for given, output, flags, cause in (
        ([lines[0], chat("b", say("changed"))], done, (), "('b') that the input lacks or has changed"),
        (lines[:1], done, (), "the input lacks"),
        (lines, done, ("--quantization", "int4"), "another model"),
        (lines, done, ("--revision", "v2"), "another model"),
        (lines, done, ("--dense-quantization", "int8"), "another model"),
        (lines, done, ("--mm-processor-kwargs", '{"max_pixels": 4096}'), "another model"),
        (lines, done * 2, (), "repeats"),
        (lines, done + b"my notes", (), "Line 3 of"),
        (lines, theirs + b"\n", (), "is not a result"),
        (lines, b"{", (), "is not a result"),
        (lines, bytes(100), (), "is not a result"),
        (lines, done, ("-o", str(batch.input)), "is not a result"),
        (lines, done, ("-o", str(batch.model)), "is not a file"),
    ):
        batch.write(*given)
        batch.output.write_bytes(output)
        before = batch.input.read_bytes()
        assert batch.run(*flags) == 1
        assert cause in capsys.readouterr().err
        assert (batch.input.read_bytes(), batch.output.read_bytes()) == (before, output)

    for harmed in (done.rstrip(), done + bytes(9), done + b'{"i', done + b"\n", done.replace(b"\n", b"\r\n")):
        batch.output.write_bytes(harmed)
        assert batch.run() == 0
        assert batch.output.read_bytes().splitlines() == done.splitlines()


def test_a_pipe_is_only_written(batch):
    batch.write(chat("a", say("a")))
    os.mkfifo(batch.output)
    results = []
    reader = threading.Thread(target=lambda: results.extend(batch.results()), daemon=True)
    reader.start()
    assert batch.run() == 0
    reader.join()
    assert list(map(content, results)) == ["a"]


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        ([b" "], (), "is empty"),
        ([[chat("a", "a")]], (), "Line 1: This is not an object"),
        ([b"\x1f\x8b\x08"], (), "unpack the file"),
        ([chat("a", "a", model="gpt-4o")], (), "'gpt-4o'"),
        ([chat("a", "a")], ("-i", "http://127.0.0.1:0/in.jsonl"), "local files"),
        ([chat("a", "a")], ("--max-inflight", "0"), "give 1 to"),
    ],
)
def test_a_batch_that_cannot_start_writes_nothing(batch, capsys, lines, flags, cause):
    batch.write(*lines)
    assert batch.run(*flags) == 1
    assert cause in capsys.readouterr().err
    assert not batch.output.exists()


def test_a_refusal_that_comes_after_the_other_lines_have_ended_is_no_failure(batch, monkeypatch):
    post, calls = job._post, itertools.count()

    async def crowded_at_first(routes, line):
        if next(calls) >= 2:
            return await post(routes, line)
        return httpx.Response(429, json={"error": {"message": "full", "type": "rate_limit_error"}})

    monkeypatch.setattr(job, "_post", crowded_at_first)
    batch.write(completion("first", "a"), completion("second", "a"))
    assert batch.run() == 0
    assert [each["response"]["status_code"] for each in batch.results()] == [200, 200]
