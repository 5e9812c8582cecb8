import codecs
import json
import re

import pytest

from rimuru.server.body import MAX_BODY_BYTES
from tests.support.scripted import LIMITS, say, user

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def error_of(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert len(error["message"]) < 600
    return error


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (COMPLETIONS, "n", 0),
        (COMPLETIONS, "n", 129),
        (COMPLETIONS, "echo", 1),
        (COMPLETIONS, "use_beam_search", True),
        (COMPLETIONS, "cache_salt", 5),
        (COMPLETIONS, "stop", ["a"] * 33),
        (COMPLETIONS, "structured_outputs", {"regex": "a", "choice": ["a"]}),
        (COMPLETIONS, "structured_outputs", {"json": {"description": "a" * 600_000}}),
        (COMPLETIONS, "best_of", 3),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "presence_penalty", 2.5),
        (COMPLETIONS, "repetition_penalty", 0),
        (COMPLETIONS, "logit_bias", {"270": 5}),
        (COMPLETIONS, "temperature", -1),
        (COMPLETIONS, "temperature", 10**400),
        (COMPLETIONS, "seed", 10**30),
        (COMPLETIONS, "max_tokens", 0),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "stop", ["a" * 100_000]),
        (COMPLETIONS, "stop_token_ids", [LIMITS.vocab_size]),
        (COMPLETIONS, "stream", "yes"),
        (COMPLETIONS, "stream_options", {"include_usage": 1}),
        (COMPLETIONS, "model", 3),
        (COMPLETIONS, "prompt", None),
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", [[]]),
        (COMPLETIONS, "prompt", 5),
        (COMPLETIONS, "prompt", {"prompt": "a"}),
        (COMPLETIONS, "prompt", [1, "a"]),
        (COMPLETIONS, "prompt", ["a", 1]),
        (COMPLETIONS, "prompt", [1, 2.5]),
        (COMPLETIONS, "prompt", [True]),
        (COMPLETIONS, "prompt", [-1]),
        (COMPLETIONS, "prompt", [LIMITS.vocab_size]),
        (COMPLETIONS, "prompt", [10**30]),
        (COMPLETIONS, "prompt", ["a"] * 1025),
        (CHAT, "tools", [{"type": "function", "function": {"name": "add"}}] * 2),
        (CHAT, "tools", [{"type": "function", "function": {"name": 'a"b'}}]),
        (CHAT, "tools", [{"type": "function", "function": {"name": f"t{n}"}} for n in range(1025)]),
        (CHAT, "tools", [{"type": "custom", "custom": {"name": "a"}}]),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "add"}}),
        (CHAT, "functions", [{"name": "add"}]),
        (CHAT, "continue_final_message", True),
        (CHAT, "tool_choice", "required"),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "reasoning_effort", "much"),
        (CHAT, "max_completion_tokens", -1),
        (CHAT, "logprobs", 3),
        (CHAT, "top_logprobs", 3),
        (CHAT, "chat_template_kwargs", {"chat_template": "x"}),
        (CHAT, "messages", None),
        (CHAT, "messages", "hi"),
        (CHAT, "messages", [{"role": 7, "content": "b"}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unusable_field_is_refused_by_name(client, path, name, value):
    body = {"prompt": "a"} if path == COMPLETIONS else {"messages": user(say("a"))}
    error = error_of(client.post(path, json=body | {name: value}))
    assert re.match(r"\w+", error["param"])[0] == name
    assert name in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": -Infinity}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b'{"prompt": ' + b"[" * 100_000,
    ],
    ids=lambda body: str(body[:40]),
)
def test_a_malformed_body_is_the_clients_error(client, body):
    error_of(client.post(COMPLETIONS, content=body))


def test_a_body_saved_with_a_mark_and_crlf_is_read(client):
    body = codecs.BOM_UTF8 + json.dumps({"prompt": say("a")}, indent=1).replace("\n", "\r\n").encode()
    assert client.post(COMPLETIONS, content=body).json()["choices"][0]["text"] == "a"


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_the_limit_is_refused(client, declared):
    body = b" " * (MAX_BODY_BYTES + 1)
    response = client.post(COMPLETIONS, content=body if declared else iter([body]))
    assert "8.00 MiB" in error_of(response, 413)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_can_never_fit_is_refused_at_once_and_the_next_is_served(client, stream):
    too_long = [1] * LIMITS.pool_tokens
    for path, body in (
        (COMPLETIONS, {"prompt": too_long}),
        (COMPLETIONS, {"prompt": [[1], too_long]}),
        (CHAT, {"messages": user("a " * 1_000_000)}),
    ):
        error = error_of(client.post(path, json=body | {"stream": stream}))
        assert error["code"] == "context_length_exceeded"
        assert f"{LIMITS.pool_tokens} tokens" in error["message"]
    assert client.post(COMPLETIONS, json={"prompt": too_long[1:], "stream": stream}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_the_engines_own_refusal_is_a_400(client, stream):
    error = error_of(client.post(COMPLETIONS, json={"prompt": "refuse;", "stream": stream}))
    assert (error["message"], error["param"]) == ("the engine refuses", "prompt")


def test_a_wrong_route_or_method_gets_the_same_shape_of_error(client):
    assert "/v1/embeddings" in error_of(client.post("/v1/embeddings"), 404)["message"]
    assert "GET" in error_of(client.get(COMPLETIONS), 405)["message"]


@pytest.mark.parametrize(
    ("path", "meant"), [("/chat/completions", "/v1/chat/completions"), ("/v1/v1/messages", "/v1/messages")]
)
def test_a_wrong_base_url_is_told_the_route_that_it_meant(client, path, meant):
    assert f"The route is {meant}:" in error_of(client.post(path), 404)["message"]
    assert "The route is" not in error_of(client.post(path + "s"), 404)["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [1] * 40_000, "n": 128}, "5120000 prompt tokens"),
        ({"prompt": ["a"] * 64, "guided_regex": "a" * 300_000}, "16800000 characters of grammar"),
        ({"prompt": [1] * 100, "n": 128, "echo": True, "logprobs": 20}, "262144 logprobs"),
        ({"prompt": [[1] * 100] * 128, "prompt_logprobs": 20}, "262144 logprobs"),
    ],
)
def test_choices_cannot_multiply_a_request_without_limit(client, fields, cause):
    assert cause in error_of(client.post(COMPLETIONS, json=fields))["message"]


def test_the_parts_of_a_body_are_limited(client):
    response = client.post(COMPLETIONS, content=b'{"prompt": "a", "metadata": [%b[]]}' % (b"[]," * 500_000))
    assert "500000 opening brackets" in error_of(response, 413)["message"]
    response = client.post("/v1/messages", json={"messages": user([{"type": "text", "text": ""}] * 10_001)})
    assert (response.status_code, "10000 blocks" in response.json()["error"]["message"]) == (400, True)
