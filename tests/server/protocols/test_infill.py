"""Fill-in-the-middle, through `suffix` and through llama.cpp's /infill."""

import json

import pytest

from rimuru.sampling import MAX_STOP_TOKENS
from tests.support.scripted import BOS, EOS, client_of, launched_scripted, save_tokenizer, say

# Some models do not mark these as special.
MARKERS = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<reponame>", "<filename>")
PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = range(EOS + 1, EOS + 6)
QUOTED = "".join(MARKERS) + "</s>"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("coder"), plain=MARKERS)
    with launched_scripted(folder) as server, client_of(server.wait_until_healthy()) as client:
        yield client
        assert "Traceback" not in server.log


def infill(client, order, **fields):
    return client.post("/infill", json={"input_prefix": order, "input_suffix": "", **fields})


def test_a_suffix_makes_a_gap_whose_sides_stay_text(coder):
    body = {"prompt": [f"tell;{QUOTED}", "tell;"], "suffix": QUOTED, "max_tokens": 9000}
    told = [json.loads(each["text"]) for each in coder.post("/v1/completions", json=body).json()["choices"]]
    quoted = QUOTED.encode()
    assert told[0]["prompt"] == [BOS, PREFIX, *b"tell;", *quoted, SUFFIX, *quoted, MIDDLE]
    assert told[1]["prompt"] == [BOS, PREFIX, *b"tell;", SUFFIX, *quoted, MIDDLE]


def test_other_files_come_first_and_stay_text(coder):
    extra = [{"filename": QUOTED, "text": QUOTED, "time": [1, 2]}]
    reply = infill(coder, "tell;", input_suffix="end", prompt=QUOTED, input_extra=extra, top_k=40)
    told, quoted = json.loads(reply.json()["content"]), QUOTED.encode()
    files = [REPOSITORY, *b"project\n", FILE, *quoted, *b"\n", *quoted, FILE, *b"current\n"]
    assert told["prompt"] == [BOS, *files, PREFIX, *b"tell;", SUFFIX, *b"end", MIDDLE, *quoted]
    assert told["top_k"] == 40


def test_a_marker_ends_the_middle(coder):
    order = say("x = 1", FILE, "next.py")
    assert infill(coder, order).json()["content"] == "x = 1"
    assert infill(coder, order, stop_token_ids=[0] * MAX_STOP_TOKENS).json()["content"] == "x = 1"
    (choice,) = coder.post("/v1/completions", json={"prompt": order, "suffix": "\n"}).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("x = 1", "stop")


@pytest.mark.parametrize(
    ("order", "fields", "content", "stop_type"),
    [
        (say("a\n  b\nc"), {"n_predict": -1, "t_max_predict_ms": 0}, "a\n  b\nc", "eos"),
        (say("abc"), {"n_predict": 2}, "ab", "limit"),
        (say("abc"), {"n_predict": 0}, "", "limit"),
        (say("abc"), {"stop": ["c"]}, "ab", "word"),
        (say("a\r\n\r\n \tb\n c\n  d"), {"n_indent": 2}, "a\r\n\r\n \tb\n ", "limit"),
        (say("abcdefghijkl\nm").replace("say", "drip"), {"t_max_predict_ms": 1}, "abcdefghijkl", "limit"),
    ],
)
def test_a_reply_ends_where_the_editor_asks_whole_or_streamed(coder, order, fields, content, stop_type):
    whole = infill(coder, order, **fields).json()
    assert (whole["content"], whole["stop"], whole["stop_type"]) == (content, True, stop_type)
    lines = infill(coder, order, stream=True, **fields).text.split("\n\n")[:-1]
    *chunks, last = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(chunk["content"] for chunk in chunks) == content
    assert (last["content"], last["stop"], last["stop_type"]) == ("", True, stop_type)


def test_an_editor_gets_the_fields_that_it_names(coder):
    wanted = ["content", "timings/predicted_n", "truncated", "tokens_cached", "absent"]
    reply = infill(coder, say("ab"), response_fields=wanted, cache_prompt=True, id_slot=0).json()
    assert reply == {"content": "ab", "timings/predicted_n": 3, "truncated": False, "tokens_cached": 2}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "a", "input_suffix": "", "n": 2}, "n"),
        ("/infill", {"input_prefix": "a" * 70_000, "input_suffix": ""}, "prompt"),
        ("/v1/completions", {"prompt": [1, 2], "suffix": "a"}, "prompt"),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}, "echo"),
        (
            "/v1/completions",
            {"prompt": "a", "suffix": "a", "truncate_prompt_tokens": 2},
            "truncate_prompt_tokens",
        ),
        ("/v1/completions", {"prompt": "a", "input_suffix": "a"}, "input_suffix"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "suffix": "a"}, "suffix"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(coder, path, body, param):
    reply = coder.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_model_without_such_tokens_says_so(client):
    for reply in (infill(client, "a"), client.post("/v1/completions", json={"prompt": "a", "suffix": "b"})):
        assert reply.status_code == 400 and "no fill-in-the-middle tokens" in reply.text
