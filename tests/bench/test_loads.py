"""The load cases, against a server that is not Rimuru."""

import json
import socket
from itertools import product
from string import ascii_lowercase

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from rimuru.bench import plots
from rimuru.bench.counters import Occupancy
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.latency import Outcome, Spread, summarise
from rimuru.bench.reply import TimedReply
from rimuru.bench.watch import Watch
from rimuru.errors import RimuruError
from tests.support.mock_stream_server import TextServer, metrics_text

WARM_UP = 16


@pytest.fixture
def dataset(tmp_path):
    """Prompts of 5, 6 and 7 words, with replies twice as long."""
    turns = [
        [{"from": "human", "value": "so, " * n}, {"from": "gpt", "value": "so " * 2 * n}] for n in (5, 6, 7)
    ]
    path = tmp_path / "chats.json"
    path.write_text(json.dumps([{"conversations": each} for each in turns]))
    return path


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    rows = ["00.0,40,3", "00.1,900,4", "00.4,40,5"]
    path.write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(f"2024-01-01 00:00:{row}\n" for row in rows)
    )
    return path


@pytest.fixture
def tokenizer(tmp_path):
    """Every word of two letters is a token, and so is each mark and each unknown word."""
    words = ["?", *map("".join, product(ascii_lowercase, repeat=2))]
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def shapes(server):
    return [(len(request["words"]), request["max_tokens"]) for request in server.requests[WARM_UP:]]


def test_a_tide_is_one_user_then_a_flood_then_one_user(bench, capsys):
    with TextServer(together=256, crowd_prompt=512) as server:
        status, result = bench("--url", server.url, "--cases", "tide")
    assert shapes(server) == [(256, 256)] * 4 + [(512, 64)] * 256 + [(256, 256)] * 4
    assert [request["among"] for request in server.requests if request["max_tokens"] == 256] == [0] * 8
    assert len({request["words"][0] for request in server.requests}) == len(server.requests)
    assert all(request["temperature"] == 0 and request["ignore_eos"] for request in server.requests)
    (case,) = result["cases"]
    before, flood, after = case["phases"]
    assert (status, case["figure"], case["ttft_seconds"]) == (
        0,
        256 * 64 / flood["seconds"],
        flood["ttft"]["mean"],
    )
    for request in before["requests"] + after["requests"]:
        assert request["tpot"] == pytest.approx((request["e2el"] - request["ttft"]) / 255)
    assert (flood["server"], case["step"]) == (None, None)
    assert "second lull: " in capsys.readouterr().out


def test_a_burst_reads_the_servers_own_counts(bench, dataset):
    def metrics(server):
        count = len(server.requests)
        return metrics_text(count) + (
            f'vllm:num_requests_running{{engine="0"}} {3 if count > WARM_UP else 0}\n'
            f'vllm:num_preemptions_total{{engine="0"}} {2 * count}\n'
        )

    with TextServer(metrics=metrics) as server:
        status, result = bench("--url", server.url, "--cases", "burst", "--dataset-path", dataset)
    assert (status, len(shapes(server)), set(shapes(server))) == (0, 256, {(5, 10), (6, 12), (7, 14)})
    seen = result["cases"][0]["phases"][0]["server"]
    assert (seen["peak_running"], seen["preemptions"], seen["steps"]) == (3, 512, 256)
    assert 0 < round(seen["mean_running"], 6) <= 3
    assert seen["timeline"][0]["pool_bytes"]["kv"] == 4096


def test_a_trace_is_sent_on_time_whether_or_not_replies_have_come(bench, trace):
    with TextServer(together=2, crowd_prompt=40, longest_prompt=100) as server:
        status, result = bench("--url", server.url, "--trace-path", trace)
    (phase,) = result["cases"][0]["phases"]
    assert (status, phase["completed"], phase["failed"], phase["output_tokens"]) == (1, 2, 1, 8)
    _, refused, last = phase["requests"]
    assert refused["sent"] >= 0.1
    assert last["sent"] >= 0.4
    assert "the prompt is too long" in refused["error"]


def test_a_model_that_rimuru_cannot_serve_is_timed_through_chat_with_a_key(bench, dataset, tokenizer, output):
    flags = [
        "--dataset-path",
        dataset,
        "--num-prompts",
        3,
        "--request-rate",
        "inf,100",
        "--tokenizer",
        tokenizer,
    ]
    with TextServer(key="sk-secret", usage=False) as server:
        flags += ["--url", server.url, "--endpoint", "/v1/chat/completions", "--api-key", "sk-secret"]
        status, result = bench(*flags, model="llama3:8b")
    assert (status, [case["case"] for case in result["cases"]]) == (0, ["sharegpt@inf", "sharegpt@100"])
    assert {request["model"] for request in server.requests} == {"llama3:8b"}
    assert shapes(server).count((1 + 5, 10)) == 2
    assert len({request["words"][0] for request in server.requests}) == len(server.requests)
    (phase,) = result["cases"][1]["phases"]
    assert (phase["prompt_tokens"], phase["output_tokens"], phase["counted_by_server"]) == (36, 36, False)
    assert "sk-secret" not in output.read_text()


@pytest.mark.parametrize("flags", [[], ["--served-model-name", "other"]])
def test_a_wrong_key_is_named_and_not_recorded(bench, output, flags, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sk-stale")
    with (
        TextServer(key="sk-secret") as server,
        pytest.raises(BenchError, match=r"<key> is not our key.*--api-key"),
    ):
        bench("--url", server.url, "--cases", "tide", *flags)
    assert "sk-stale" not in output.read_text()


def test_replies_that_end_early_count_as_they_are_but_make_no_burst(bench, dataset, tokenizer, capsys):
    flags = ["--cases", "sharegpt,tide", "--dataset-path", dataset, "--num-prompts", 3]
    with TextServer(strict=True, longest_reply=10) as server:
        status, result = bench("--url", server.url, *flags, model=tokenizer)
    served, tide = result["cases"]
    assert (status, result["ignore_eos"], result["served_model"]) == (1, False, "other")
    assert (served["phases"][0]["short"], served["phases"][0]["output_tokens"]) == (2, 30)
    assert "4 of 4 replies ended early" in tide["error"]
    assert "2 replies ended early" in capsys.readouterr().out


def test_short_replies_are_noticed_without_usage_too(bench, tokenizer):
    with TextServer(usage=False, longest_reply=20) as server:
        _, result = bench("--url", server.url, "--cases", "tide", model=tokenizer)
    assert "4 of 4 replies ended early" in result["cases"][0]["error"]


def test_a_tide_with_a_refused_request_has_no_figure(bench):
    with TextServer(longest_prompt=100) as server:
        status, result = bench("--url", server.url, "--cases", "tide")
    assert (status, result["cases"][0]["error"][:22]) == (1, "4 of 4 requests failed")


def test_a_wrong_token_ends_a_load_at_once(bench, trace):
    with TextServer(edit=lambda words: [*words[:2], " t9999"] if len(words) == 3 else words) as server:
        with pytest.raises(BenchError, match=r"WRONG TOKEN.* token 3 is 't9999'"):
            bench("--url", server.url, "--trace-path", trace, "--request-rate", 0.01)
        assert shapes(server) == [(40, 3)]


def test_a_server_that_serves_nothing_ends_the_run(bench):
    with TextServer(ending=False) as server, pytest.raises(BenchError, match=r"warm-up.*before its end"):
        bench("--url", server.url, "--cases", "tide")
    with socket.socket() as deaf, pytest.raises(BenchError, match="is the server up"):
        deaf.bind(("127.0.0.1", 0))
        bench(
            "--url",
            f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "--cases",
            "tide",
            "--served-model-name",
            "m",
        )


def test_the_plot_shows_each_load_and_the_sweep(bench, dataset, tmp_path, monkeypatch):
    drawn, draw = [], plots.draw
    monkeypatch.setattr(plots, "draw", lambda report: drawn.append(draw(report)) or drawn[0])
    flags = ["--dataset-path", dataset, "--num-prompts", 3, "--request-rate", "200,100"]
    with TextServer() as server:
        _, result = bench("--url", server.url, *flags, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    fast, slow = result["cases"]
    sweep, _, _, ttft, *_ = drawn[0].axes
    assert sweep.lines[0].get_xydata().tolist() == [[100, slow["figure"]], [200, fast["figure"]]]
    assert [*ttft.lines[0].get_ydata()] == [
        1000 * request["ttft"] for request in fast["phases"][0]["requests"]
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cases burst", "give --dataset-path"),
        ("--cases trace", "give --trace-path"),
        ("--cases tide --num-prompts 5", "--num-prompts is for sharegpt or trace"),
        ("--cases burst --dataset-path x --request-rate 1", "--request-rate is for"),
        ("--dataset-path x --num-prompts 0", "use 1 to 100000"),
        ("--dataset-path x --request-rate nan", "requests a second"),
        ("--dataset-path x --request-rate 0,5", "requests a second"),
        ("--dataset-path x --burstiness 0.5", "give a finite --request-rate"),
        ("--dataset-path x --request-rate 1 --burstiness 0", "use 0.01 to 100"),
        ("--dataset-path x", "Cannot read x"),
        ("--dataset-path x --tokenizer ./y", "give --tokenizer"),
        ("--dataset-path result.json", "is read by this run"),
        ("--plot plot.txt", "ending in .png"),
        ("--plot absent/plot.png", "another --plot"),
        ("--api-key k", "drop --api-key"),
    ],
)
def test_bad_settings_are_refused_before_a_server_starts(bench, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RimuruError, match=message):
        bench(*flags.split())


def test_figures_leave_out_failed_requests_and_one_token_replies_have_no_tpot():
    sizes = {"late": 0, "prompt_tokens": 10, "max_tokens": 5}
    outcomes = [
        Outcome(sent=1, ttft=1, tpot=0.5, e2el=3, output_tokens=5, gaps=[0.5, 1.5], **sizes),
        Outcome(sent=2, ttft=3, e2el=3, output_tokens=1, **sizes),
        Outcome(sent=3, error="refused", **sizes),
    ]
    result = summarise("load", outcomes, None)
    assert (result.seconds, result.output_throughput, result.request_throughput) == (4, 1.5, 0.5)
    assert (result.prompt_tokens, result.tpot.mean, result.itl.p50) == (20, 0.5, 1)
    assert result.ttft == Spread(2, 2, pytest.approx(2.8), pytest.approx(2.98), 3)


def test_running_requests_are_averaged_over_time_and_only_while_the_load_ran():
    watch = Watch(None, 0)
    samples = {0: 0, 10: 0, 11: 8, 11.5: 8, 12: 8, 14: 8, 99: 8}
    watch._samples = [(seconds, Occupancy(running, None, None)) for seconds, running in samples.items()]
    view = watch.view(10, 18)
    assert (view.mean_running, view.peak_running, view.preemptions) == (7.5, 8, None)


def test_a_role_is_no_first_token_but_reasoning_is():
    reply = TimedReply()
    for now, delta in enumerate(
        [{"role": "assistant", "content": None}, {"reasoning": "Hm"}, {"content": "!"}]
    ):
        reply.receive(json.dumps({"choices": [{"delta": delta}]}).encode(), now)
    reply.receive(b'{"usage": {"completion_tokens": 2}}', 9)
    assert (reply.times, reply.ended, reply.output_tokens, reply.finish_reason) == ([1, 2], 2, 2, None)


@pytest.mark.parametrize(
    "data", [b'{"error": "full", "choices": []}', b'{"choices": [{"text": 1}]}', b"[]", b"{}"]
)
def test_an_event_that_is_no_token_fails_its_request(data):
    with pytest.raises(CaseError, match="instead of a token"):
        TimedReply().receive(data, 0)


def test_a_duration_cuts_open_replies_and_counts_their_wait(bench, trace, capsys):
    with TextServer(together=2, crowd_prompt=900) as server:  # which never answers the second request
        status, result = bench(
            "--url", server.url, "--trace-path", trace, "--request-rate", 0.5, "--duration", 3
        )
    (phase,) = result["cases"][0]["phases"]
    served, waiting = phase["requests"]
    assert (status, phase["completed"], phase["cut"], phase["failed"], phase["output_tokens"]) == (
        0,
        2,
        1,
        0,
        3,
    )
    assert waiting["output_tokens"] == 0 and waiting["ttft"] == waiting["e2el"]
    assert phase["request_throughput"] == 1 / phase["seconds"] and served["output_tokens"] == 3
    assert "1 replies were cut" in capsys.readouterr().out
