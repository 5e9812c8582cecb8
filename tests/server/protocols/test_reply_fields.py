"""What replies hold beside their text, as vLLM's clients and Open Responses expect it."""

import pytest

from tests.support.protocols import AGENT, CHAT, RESPONSES, SCRIPT, whole
from tests.support.scripted import EOS, events, named_events, say, user


def test_a_models_card_names_its_root(client):
    assert "scripted" in client.get("/v1/models").json()["data"][0]["root"]


def test_what_was_not_asked_for_is_null(client):
    chat = client.post(CHAT.path, json={"messages": user(say("a"))}).json()
    (choice,) = client.post("/v1/completions", json={"prompt": say("a")}).json()["choices"]
    for holder in (chat, choice):
        assert (holder["prompt_logprobs"], holder["prompt_token_ids"]) == (None, None)
    assert (chat["choices"][0]["token_ids"], choice["token_ids"]) == (None, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT.path, "/v1/completions"])
def test_token_ids_come_with_every_token_and_the_prompts_come_once(agent, path, stream):
    tokens = [*b"a <tool", EOS]  # a chat holds back the last of this text
    body = CHAT.body(say(*tokens)) if path == CHAT.path else {"prompt": say(*tokens)}
    response = agent.post(path, json=body | {"return_token_ids": True, "stream": stream})
    chunks = events(response) if stream else [response.json()]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [token for choice in choices for token in choice["token_ids"]] == tokens
    prompts = [each.get("prompt_token_ids") for each in (chunks if path == CHAT.path else choices)]
    assert prompts == [agent.post("/tokenize", json=body).json()["tokens"]] + [None] * (len(chunks) - 1)


def test_the_end_of_a_calls_arguments_names_the_function(agent):
    stream = named_events(agent.post(RESPONSES.path, json=RESPONSES.body(say(SCRIPT), stream=True)))
    assert [each["name"] for each in stream if each["type"].endswith("arguments.done")] == ["add", "add"]


def test_a_response_has_every_field_of_open_responses(agent):
    plain = {
        "background": False,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "max_tool_calls": None,
        "metadata": {},
        "previous_response_id": None,
        "prompt_cache_key": None,
        "reasoning": {"effort": None, "summary": None},
        "safety_identifier": None,
        "service_tier": "default",
        "text": {"format": {"type": "text"}},
        "top_logprobs": 0,
        "truncation": "disabled",
    }
    form = {
        "type": "json_schema",
        "name": "a",
        "description": None,
        "schema": {"type": "null"},
        "strict": True,
    }
    own = {
        "frequency_penalty": 0.5,
        "presence_penalty": 1.5,
        "max_tool_calls": 3,
        "metadata": {"a": "b"},
        "prompt_cache_key": "key",
        "reasoning": {"effort": "none", "summary": None},
        "safety_identifier": "someone",
        "text": {"format": form},
        "top_logprobs": 1,
        "truncation": "auto",
    }
    for fields in ({}, own):
        body = RESPONSES.body(say("null"), stream=True, **fields)
        created, *_, completed = named_events(agent.post(RESPONSES.path, json=body))
        for response in (created["response"], completed["response"]):
            assert {name: response[name] for name in plain} == plain | fields
        assert created["response"]["completed_at"] is None
        assert completed["response"]["completed_at"] >= completed["response"]["created_at"]


def test_responses_gives_the_logprobs_of_its_texts_tokens(agent):
    body = RESPONSES.body(say(AGENT.thought, "Né"), include=["message.output_text.logprobs"], top_logprobs=2)
    stream = named_events(agent.post(RESPONSES.path, json=body | {"stream": True}))
    for answer in (whole(agent, RESPONSES, body), stream[-1]["response"]):
        scores = answer["output"][-1]["content"][0]["logprobs"]
        assert bytes(byte for each in scores for byte in each["bytes"]).decode() == "Né"
        assert {(each["logprob"], len(each["top_logprobs"])) for each in scores} == {(-2, 2)}
    deltas = [each for each in stream if each["type"] == "response.output_text.delta"]
    assert [score for each in deltas for score in each["logprobs"]] == scores


def test_invocations_is_a_chat_or_a_completion_as_its_body_has_it(client):
    chat = client.post("/invocations", json={"messages": user(say("a"))}).json()
    assert chat["choices"][0]["message"]["content"] == "a"
    chunks = events(client.post("/invocations", json={"prompt": say("a"), "stream": True}))
    assert chunks[0]["choices"][0]["text"] == "a"


def test_tokenizer_info_gives_the_tokenizers_settings_and_no_paths(agent):
    response = agent.get("/tokenizer_info")
    info = response.json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", AGENT.template)
    assert info["tokenizer_class"]
    assert not any(isinstance(value, str) and value.startswith("/") for value in info.values())
