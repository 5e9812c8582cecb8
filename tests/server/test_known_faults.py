"""Faults that other engines shipped in their APIs, as a client would meet them."""

import json

import pytest

from tests.support.protocols import CHAT, SCRIPT, joined_calls, say_in_two
from tests.support.scripted import events, say, user


def test_a_stop_string_leaves_the_reasoning_whole_wherever_the_text_is_cut(agent):
    """Known fault 2. One stop never comes, and the other is part of the closing tag."""
    for position in range(SCRIPT.index("Adding") + 2):
        body = CHAT.body(say_in_two(position), stop=["zzzz", "/think"])
        parts, ending, _ = CHAT.reduced(CHAT.streamed(agent, body))
        assert (parts[:2], ending) == ([("reasoning", "hm"), ("content", "Adding.")], "tool_calls")


def test_a_character_that_is_cut_off_keeps_its_bytes_in_the_logprobs(client):
    """Known fault 3."""
    body = {"messages": user(say(b"\xf0\x9f", b"\xa6", b"\x80")), "logprobs": True, "max_tokens": 2}
    (whole,) = client.post(CHAT.path, json=body).json()["choices"]
    chunks = [chunk["choices"][0] for chunk in events(client.post(CHAT.path, json=body | {"stream": True}))]
    entries = [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]
    assert [bytes(entry["bytes"]) for entry in entries] == [b"\xf0\x9f", b"\xa6"]
    assert entries == whole["logprobs"]["content"]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == whole["message"]["content"]


def test_each_of_n_choices_has_its_own_parser(agent):
    """Known fault 6. The choices' tokens arrive in turns."""
    body = CHAT.body(say(SCRIPT), n=3)
    answer = agent.post(CHAT.path, json=body).json()
    expected, _, _ = CHAT.reduced(agent.post(CHAT.path, json=body | {"n": 1}).json())
    assert [CHAT.reduced(answer | {"choices": [each]})[0] for each in answer["choices"]] == [expected] * 3

    choices = [chunk["choices"][0] for chunk in events(agent.post(CHAT.path, json=body | {"stream": True}))]
    deltas = [[choice["delta"] for choice in choices if choice["index"] == index] for index in range(3)]
    thoughts = ["".join(delta.get("reasoning", "") for delta in own) for own in deltas]
    calls = [
        [(call["index"], json.loads(call["function"]["arguments"])["a"]) for call in joined_calls(own)]
        for own in deltas
    ]
    assert (thoughts, calls) == (["hm"] * 3, [[(0, 1), (1, 2)]] * 3)


@pytest.mark.parametrize(("arguments", "status"), [('{"a":1}', 200), ("", 200), ("{", 200)])
def test_a_calls_arguments_in_the_history_never_give_a_500(agent, arguments, status):
    """Known fault 11."""
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    body = CHAT.body(say("a"))
    body["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    response = agent.post(CHAT.path, json=body)
    assert (response.status_code, "function.arguments" in response.text) == (status, status == 400)
