"""What coding agents need, in each of the three protocols."""

import base64
import json

import pytest

from tests.support.families import ADD, ARGUMENTS
from tests.support.protocols import (
    CHAT,
    MESSAGES,
    PROTOCOLS,
    RESPONSES,
    SCRIPT,
    say_in_two,
    tokens_until,
    told,
    whole,
)
from tests.support.scripted import LIMITS, named_events, say

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)

PARTS = [("reasoning", "hm"), ("content", "Adding."), *(("add", each) for each in ARGUMENTS)]
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}},
    RESPONSES: {"type": "input_image", "image_url": "data:,"},
}


def both_ways(client, protocol, body):
    reply = protocol.reduced(whole(client, protocol, body))
    assert protocol.reduced(protocol.streamed(client, body)) == reply
    return reply


@each_protocol
def test_split_at_every_position_the_stream_equals_the_whole_reply(agent, protocol):
    for order in (say(SCRIPT), *map(say_in_two, range(len(SCRIPT)))):
        assert both_ways(agent, protocol, protocol.body(order))[:2] == (PARTS, protocol.called)


@each_protocol
@pytest.mark.parametrize("end", ["hm", "Add", '"a": 2'])
def test_a_reply_that_is_cut_off_says_so_and_is_valid_as_history(agent, protocol, end):
    body = protocol.body(say(SCRIPT), **protocol.ceiling(tokens_until(end)))
    streamed = protocol.streamed(agent, body)
    parts, ending, _ = protocol.reduced(whole(agent, protocol, body))
    assert ending == protocol.cut_off
    assert any(text.endswith(end) for kind, text in parts if kind != "add")
    unfinished = [*PARTS[:-1], ("add", None)] if end == '"a": 2' else parts
    assert protocol.reduced(streamed)[:2] == (unfinished, ending)
    protocol.add_turn(body, streamed, "1", "Go on.")
    whole(agent, protocol, body)


@each_protocol
def test_an_empty_reply_ends_properly_and_no_ceiling_is_too_high(agent, protocol):
    parts, ending, (_, tokens) = both_ways(agent, protocol, protocol.body(say(), **protocol.ceiling(10**30)))
    assert (parts, ending, tokens) == ([], protocol.stopped, 1)


@each_protocol
def test_a_ten_turn_tool_loop_with_reminders_reuses_the_prompt_before(agent, protocol):
    order = say_in_two(20)
    body, before = protocol.body(order), 0
    for turn in range(11):
        answer = whole(agent, protocol, body)
        assert protocol.cached(answer) >= before
        before = protocol.reduced(answer)[2][0]
        protocol.add_turn(body, answer, f"result {turn}", f"reminder {turn}")
    protocol.add_turn(body, answer, "tell;", "last")
    prompt = told(agent, protocol, body)["prompt"]
    assert [prompt.count(text) for text in ("<think>hm</think>", "reminder 9", "result 9")] == [12, 1, 2]
    assert "billing" not in prompt


def test_the_three_protocols_make_one_prompt(agent):
    prompts = []
    for protocol in PROTOCOLS:
        body = protocol.body(say(SCRIPT))
        protocol.add_turn(body, whole(agent, protocol, body), "tell;", "note")
        prompt = told(agent, protocol, body)["prompt"]
        prompts.append(prompt.replace("<system-reminder>", "").replace("</system-reminder>", ""))
    assert len(set(prompts)) == 1


@each_protocol
def test_the_checkpoints_sampling_defaults_fill_in_for_the_request(agent, protocol):
    given = told(agent, protocol, protocol.body("tell;", top_k=3, temperature=None))
    assert (given["temperature"], given["top_k"], given["top_p"]) == (0.6, 3, 1)


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"thinking": {"type": "disabled"}}),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}),
        (MESSAGES, {"thinking": None}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
    ],
)
def test_thinking_can_be_switched_off(agent, protocol, fields):
    assert told(agent, protocol, protocol.body("tell;"))["prompt"].endswith("[assistant]")
    assert told(agent, protocol, protocol.body("tell;", **fields))["prompt"].endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("protocol", "choice", "calls"),
    [
        (CHAT, "required", 2),
        (CHAT, {"type": "function", "function": {"name": "add"}}, 1),
        (
            CHAT,
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": ADD}]}},
            2,
        ),
        (MESSAGES, {"type": "any"}, 2),
        (MESSAGES, {"type": "any", "disable_parallel_tool_use": True}, 1),
        (MESSAGES, {"type": "tool", "name": "add"}, 1),
        (RESPONSES, "required", 2),
        (RESPONSES, {"type": "function", "name": "add"}, 1),
        (
            RESPONSES,
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "add"}]},
            2,
        ),
    ],
)
def test_a_forced_call_is_bound_by_a_grammar_after_the_reasoning(agent, protocol, choice, calls):
    form = told(agent, protocol, protocol.body("tell;", tool_choice=choice))
    assert '\\"add\\"' in form["structured_outputs"]["grammar"]
    assert form["prompt"].endswith("<think>\n")
    body = protocol.body(say(SCRIPT.removeprefix("<think>\n")), tool_choice=choice)
    assert both_ways(agent, protocol, body)[:2] == (PARTS[: 2 + calls], protocol.called)


@pytest.mark.parametrize(
    ("protocol", "choice"), [(CHAT, "none"), (MESSAGES, {"type": "none"}), (RESPONSES, "none")]
)
def test_with_the_choice_none_the_prompt_stays_as_the_cache_has_it(agent, protocol, choice):
    assert "[tools]" in told(agent, protocol, protocol.body("tell;", tool_choice=choice))["prompt"]


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {"type": "null"}}}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "null"}}}}),
    ],
)
def test_a_schema_reaches_the_engine(agent, protocol, fields):
    unchecked = {"ignore_eos": True, **protocol.ceiling(2000)}  # since it never stops
    form = told(agent, protocol, protocol.body("tell;", tools=None, **unchecked, **fields))[
        "structured_outputs"
    ]
    assert (form["json"], len(form["after_tokens"])) == ('{"type":"null"}', 1)


@each_protocol
def test_an_image_is_refused_in_the_newest_message_and_a_placeholder_elsewhere(agent, protocol):
    refused = agent.post(protocol.path, json=protocol.body([IMAGES[protocol]]))
    assert (refused.status_code, "take the image out" in refused.text) == (400, True)

    answer = whole(agent, protocol, protocol.body(say(SCRIPT)))
    body = protocol.body([IMAGES[protocol]])
    protocol.add_turn(body, answer, [IMAGES[protocol]], "tell;")
    assert told(agent, protocol, body)["prompt"].count("[image omitted") == 3


@pytest.mark.parametrize("length", [LIMITS.pool_tokens, 1_000_000])
@pytest.mark.parametrize("stream", [False, True])
@each_protocol
def test_an_overlong_prompt_gets_its_protocols_own_error(agent, protocol, stream, length):
    response = agent.post(protocol.path, json=protocol.body("a" * length, stream=stream))
    if protocol is RESPONSES and stream:
        failed = named_events(response)[-1]
        assert (failed["type"], failed["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )
        return
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    if protocol is MESSAGES:
        words = error["message"].split()
        assert error["message"].startswith(
            f"prompt is too long: {words[4]} tokens > {LIMITS.pool_tokens - 1} max"
        )
        assert length < int(words[4]) < length + 1000
    else:
        assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "order",
    ["queue;", "prefill;", say("<tool_call>", " " * 500).replace("say", "drip")],
    ids=lambda order: order[:4],
)
@pytest.mark.parametrize(
    ("protocol", "sign"),
    [(CHAT, ": keep-alive"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")],
)
def test_a_silent_stream_is_kept_alive(agent, protocol, sign, order):
    with agent.stream("POST", protocol.path, json=protocol.body(order, stream=True)) as response:
        signs = (line for line in response.iter_lines() if line == sign)
        assert [next(signs, None), next(signs, None)] == [sign, sign]


@each_protocol
def test_what_has_no_meaning_here_is_skipped_with_one_notice(agent, agent_server, protocol):
    name = f"novel{len(protocol.path)}{protocol.path[4]}"
    body = protocol.body("tell;", **{name: 1})
    if protocol is not CHAT:
        body["tools"].append({"type": f"{name}_search"})
    assert (
        told(agent, protocol, body)
        == told(agent, protocol, body)
        == told(agent, protocol, protocol.body("tell;"))
    )
    assert agent_server.log.count(f"field '{name}'") == 1
    assert agent_server.log.count(f"hosted tool '{name}_search'") == (protocol is not CHAT)


def test_namespaced_and_custom_tools_make_the_round_trip(agent):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "x+"},
    }
    tools = [
        {
            "type": "namespace",
            "name": "maths",
            "description": "Sums.",
            "tools": [{"type": "function", **ADD}],
        },
        patch,
    ]
    calls = [{"name": "maths__add", "arguments": {"a": 1}}, {"name": "patch", "arguments": {"input": "x\n"}}]
    body = RESPONSES.body(say(*(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)), tools=tools)
    first, second = output = whole(agent, RESPONSES, body)["output"]
    assert (first["type"], first["namespace"], first["name"]) == ("function_call", "maths", "add")
    assert (second["type"], second["name"], second["input"]) == ("custom_tool_call", "patch", "x\n")

    body["input"] += [
        *output,
        {"type": "custom_tool_call_output", "call_id": second["call_id"], "output": "tell;"},
    ]
    prompt = told(agent, RESPONSES, body)["prompt"]
    assert all(text in prompt for text in ("Sums.", "x+", *map(json.dumps, calls)))


def test_a_deferred_tool_is_shown_and_a_search_that_finds_it_names_it(agent):
    body = MESSAGES.body(say(SCRIPT))
    body["tools"][0]["defer_loading"] = True
    found = [{"type": "tool_reference", "tool_name": "add"}]
    MESSAGES.add_turn(body, whole(agent, MESSAGES, body), found, "tell;")
    prompt = told(agent, MESSAGES, body)["prompt"]
    assert (ADD["description"] in prompt, prompt.count("The tool add is ready")) == (True, 2)


def test_reasoning_comes_back_from_its_opaque_form_alone(agent):
    body = RESPONSES.body(say(SCRIPT), include=["reasoning.encrypted_content"])
    answer = whole(agent, RESPONSES, body)
    del answer["output"][0]["content"]
    answer["output"].insert(0, {"type": "reasoning", "encrypted_content": base64.b64encode(b"\xff").decode()})
    RESPONSES.add_turn(body, answer, "tell;", "note")
    assert "<think>hm</think>" in told(agent, RESPONSES, body)["prompt"]


def test_messages_names_the_stop_sequence_and_continues_a_begun_reply(agent):
    body = MESSAGES.body(say("le. More"), stop_sequences=["."])
    body["messages"].append({"role": "assistant", "content": "Ni"})
    for answer in (whole(agent, MESSAGES, body), MESSAGES.streamed(agent, body)):
        assert answer["content"] == [{"type": "text", "text": "le"}]
        assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", ".")


@each_protocol
def test_an_error_in_a_begun_stream_is_its_last_event(agent, protocol):
    response = agent.post(protocol.path, json=protocol.body("fault;", stream=True))
    ending = {CHAT: "data: [DONE]", MESSAGES: "event: error", RESPONSES: "event: response.failed"}[protocol]
    assert response.text.split("\n\n")[-2].startswith(ending)
    assert "the logits are not finite" in response.text
    assert agent.post(protocol.path, json=protocol.body("fault;")).status_code == 500
