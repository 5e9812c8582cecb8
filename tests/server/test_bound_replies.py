"""Schemas, forced calls and budgets in every protocol, with a real engine and a model that reasons."""

import json

import httpx
import pytest

from tests.support.protocols import CHAT, MESSAGES, PROTOCOLS, RESPONSES, whole
from tests.support.scripted import EOS, user
from tests.support.serving import serving
from tests.support.speaking import object_of, save_speaker

CALL = 264  # <tool_call>
FLAG = object_of(["p"], p={"type": "boolean"})
SHORT = {"logit_bias": {EOS: 100, ord(" "): -100, ord("\n"): -50}, "max_tokens": 200, "temperature": 0}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = save_speaker("qwen3.5", tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    flags = ["--device", "cpu", "--dtype", "float32", "--pool-memory", "16MiB"]
    with serving(folder, *flags) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


def shaped(protocol, schema, strict=True):
    body = protocol.body("hi")
    del body["tools"]
    named = {"name": "answer", "schema": schema, "strict": strict}
    return (
        body
        | {
            CHAT: {"response_format": {"type": "json_schema", "json_schema": named}},
            MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
            RESPONSES: {"text": {"format": {"type": "json_schema", **named}}},
        }[protocol]
    )


def answer_to(http, schema, strict=True, **fields):
    parts, ending, _ = CHAT.reduced(whole(http, CHAT, shaped(CHAT, schema, strict) | SHORT | fields))
    assert ending == "stop"
    return dict(parts)["content"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_model_that_would_end_while_reasoning_gives_the_answer(http, protocol):
    parts, ending, _ = protocol.reduced(whole(http, protocol, shaped(protocol, FLAG) | SHORT))
    assert ending == protocol.stopped and set(json.loads(dict(parts)["content"])) == {"p"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_model_that_would_end_while_reasoning_makes_the_forced_call(http, protocol):
    choice = {"type": "any"} if protocol is MESSAGES else "required"
    body = protocol.body("hi", tool_choice=choice) | SHORT
    declaration = body["tools"][0].get("function", body["tools"][0])
    tool = declaration | {"input_schema" if protocol is MESSAGES else "parameters": FLAG, "strict": True}
    body["tools"] = [{"type": "function", "function": tool} if protocol is CHAT else tool]
    parts, ending, _ = protocol.reduced(protocol.streamed(http, body))
    assert ending == protocol.called and set(dict(parts)["add"]) == {"p"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_reasoning_is_closed_at_its_budget(http, protocol):
    budget = {"thinking": {"type": "enabled", "budget_tokens": 12}}
    fields = budget if protocol is MESSAGES else {"thinking_token_budget": 12}
    body = protocol.body("hi", **fields, **protocol.ceiling(20), logit_bias={ord("a"): 100})
    assert protocol.reduced(whole(http, protocol, body))[0] == [("reasoning", "a" * 12), ("content", "a" * 7)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_under_the_choice_none_no_call_is_begun(http, protocol):
    choice = {"type": "none"} if protocol is MESSAGES else "none"
    eager = {"logit_bias": {CALL: 100, ord("a"): 50}, "thinking_token_budget": 0}
    body = protocol.body("hi", tool_choice=choice, **eager, **protocol.ceiling(4))
    assert protocol.reduced(whole(http, protocol, body))[0] == [("content", "aaa")]


def test_only_allowed_tokens_are_drawn(http):
    body = {"prompt": "hi", "allowed_token_ids": [*b"xy"], "max_tokens": 30, "seed": 0, "temperature": 5}
    assert set(http.post("/v1/completions", json=body).json()["choices"][0]["text"]) == {"x", "y"}


def test_a_number_that_a_grammar_would_round_is_refused(http):
    body = shaped(CHAT, {"enum": [1234567890123456789]}) | SHORT | {"reasoning_effort": "none"}
    response = http.post(CHAT.path, json=body)
    assert response.status_code == 400 and "1234567890123456789" in response.json()["error"]["message"]


def test_an_excluded_end_of_a_range_is_never_the_answer(http):
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    assert 0 < json.loads(answer_to(http, schema, reasoning_effort="none")) <= 0.5


def test_a_continued_answer_fits_the_schema_as_a_whole(http):
    def continued(text):
        messages = [*user("hi"), {"role": "assistant", "content": text}]
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    assert set(json.loads('{"p":' + answer_to(http, FLAG, **continued('{"p":')))) == {"p"}
    response = http.post(CHAT.path, json=shaped(CHAT, FLAG) | continued("Well,"))
    assert response.status_code == 400 and "does not begin in that form" in response.text


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_strict_answer_that_is_cut_by_a_stop_does_not_pass_as_finished(http, protocol, stream):
    stop = {"stop_sequences" if protocol is MESSAGES else "stop": [":"]}
    body = shaped(protocol, FLAG) | SHORT | stop | {"thinking_token_budget": 0, "stream": stream}
    response = http.post(protocol.path, json=body)
    assert "not what its strict schema asks for" in response.text
    assert response.status_code == (200 if stream else 400)
    assert not any(mark in response.text for mark in ('"stop"', "message_stop", "response.completed"))


def test_a_lax_schema_loses_only_the_rule_that_no_grammar_holds(http):
    schema = {"type": "array", "uniqueItems": True, "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    assert json.loads(answer_to(http, schema, strict=False, reasoning_effort="none")) == [1]
    assert http.post(CHAT.path, json=shaped(CHAT, schema)).status_code == 400


def wide(count, required):
    names = [f"property_{index}" for index in range(count)]
    return {
        "type": "object",
        "properties": {name: {"type": "boolean"} for name in names},
        "required": names * required,
    }


@pytest.mark.parametrize(("count", "required"), [(1024, False), (3000, True)])
def test_a_wide_object_is_served(http, count, required):
    bias = {ord("p"): 20, ord('"'): 10, ord(","): 10, ord("}"): -100} | dict.fromkeys(b" \n\r\t", -100)
    fields = {"max_tokens": 60, "logit_bias": bias, "reasoning_effort": "none", "temperature": 0}
    schema = wide(count, required)
    parts, ending, _ = CHAT.reduced(
        whole(http, CHAT, shaped(CHAT, schema | {"additionalProperties": False}) | fields)
    )
    assert ending == "length" and parts[0][1].count('"property_') > 1


@pytest.mark.parametrize("required", [False, True])
def test_too_many_properties_are_refused_at_once_by_the_limit(http, required):
    response = http.post(CHAT.path, json=shaped(CHAT, wide(5000, required)) | {"stream": True})
    assert response.status_code == 400 and "over 3000 properties, or over 1024 optional" in response.text
