"""Tools that a protocol defines and the client runs, and the kinds of content that results hold."""

import base64
import json

import pytest
from pydantic import TypeAdapter

from tests.support.protocols import CHAT, MESSAGES, RESPONSES, SCRIPT, told, whole
from tests.support.scripted import named_events, say

NOTES = base64.b64encode("\N{BYTE ORDER MARK}The Nile is long.".encode()).decode()
TEXT = {"type": "text", "text": "The Nile is long."}


def calling(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "atlas", "title": "Rivers", "content": [TEXT]},
        {"type": "document", "title": "Rivers", "source": {"type": "content", "content": [TEXT]}},
        {"type": "document", "title": "Rivers", "source": {"type": "content", "content": TEXT["text"]}},
        {
            "type": "document",
            "title": "Rivers",
            "source": {"type": "base64", "media_type": "text/csv", "data": NOTES},
        },
    ],
    ids=["search", "blocks", "string", "base64"],
)
def test_readable_blocks_reach_the_model_from_the_user_and_from_a_tool(agent, block):
    body = MESSAGES.body(say(SCRIPT))
    MESSAGES.add_turn(body, whole(agent, MESSAGES, body), [block], "note")
    body["messages"].append({"role": "user", "content": [block, {"type": "text", "text": "tell;"}]})
    prompt = told(agent, MESSAGES, body)["prompt"]
    assert (prompt.count("Rivers"), prompt.count("\nThe Nile is long."), "omitted" in prompt) == (3, 3, False)


@pytest.mark.parametrize("protocol", [CHAT, RESPONSES], ids=["chat", "responses"])
def test_a_file_is_read_if_it_is_text(agent, protocol):
    def body(kind):
        file = {"filename": "notes", "file_data": f"data:{kind};base64,{NOTES}"}
        part = {"type": "file", "file": file} if protocol is CHAT else {"type": "input_file", **file}
        return protocol.body([part, {"type": "text", "text": "tell;"}])

    assert "notes\n\nThe Nile is long." in told(agent, protocol, body("text/plain;charset=utf-8"))["prompt"]
    assert "take the file out" in agent.post(protocol.path, json=body("application/pdf")).text


@pytest.mark.parametrize(
    ("kind", "name", "parameter"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "new_path"),
    ],
)
def test_anthropics_client_tools_are_functions(agent, kind, name, parameter):
    tools, arguments = [{"type": kind, "name": name}], {"command": "view"}
    assert f'"{parameter}"' in told(agent, MESSAGES, MESSAGES.body("tell;", tools=tools))["prompt"]
    answer = whole(agent, MESSAGES, MESSAGES.body(say(calling(name, arguments)), tools=tools))
    assert MESSAGES.reduced(answer)[:2] == ([(name, arguments)], "tool_use")


PATCH = {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+b\n"}
FOUND = {"type": "function", "name": "weigh", "description": "It worked."}
EXIT = {"stdout": "It worked.", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}


@pytest.mark.parametrize(
    ("tool", "arguments", "call", "result"),
    [
        (
            {"type": "shell"},
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "output": [EXIT]},
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls"]},
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"type": "local_shell_call_output", "output": "It worked."},
        ),
        (
            {"type": "apply_patch"},
            PATCH,
            {"type": "apply_patch_call", "operation": PATCH},
            {"type": "apply_patch_call_output", "status": "completed", "output": "It worked."},
        ),
        (
            {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
            {"query": "scales"},
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "scales"}},
            {"type": "tool_search_output", "tools": [FOUND]},
        ),
    ],
    ids=["shell", "local_shell", "apply_patch", "tool_search"],
)
def test_openais_client_tools_make_the_round_trip_in_their_own_form(agent, tool, arguments, call, result):
    types = pytest.importorskip("openai").types.responses
    written = calling(tool["type"], arguments)
    body = RESPONSES.body(say(written), tools=[tool])
    stream = named_events(agent.post(RESPONSES.path, json=body | {"stream": True}))
    TypeAdapter(list[types.ResponseStreamEvent]).validate_python(stream, strict=True)
    for answer in (whole(agent, RESPONSES, body), stream[-1]["response"]):
        (item,) = answer["output"]
        assert call.items() <= item.items()

    body["input"] += [item, result | {"call_id": item["call_id"]}, {"role": "user", "content": "tell;"}]
    prompt = told(agent, RESPONSES, body)["prompt"]
    assert (written in prompt, "It worked." in prompt) == (True, True)


def test_a_client_tool_can_be_forced_and_a_hosted_shell_is_not_shown(agent):
    body = RESPONSES.body("tell;", tools=[{"type": "shell"}], tool_choice={"type": "shell"})
    assert "commands" in told(agent, RESPONSES, body)["structured_outputs"]["grammar"]
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    assert "[tools]" not in told(agent, RESPONSES, RESPONSES.body("tell;", tools=[hosted]))["prompt"]


@pytest.mark.parametrize(("protocol", "kind"), [(MESSAGES, "computer_20250124"), (RESPONSES, "computer")])
def test_a_tool_that_drives_a_screen_is_refused_whatever_the_model_reads(agent, protocol, kind):
    refused = agent.post(protocol.path, json=protocol.body(say(), tools=[{"type": kind}]))
    assert (refused.status_code, f"The tool {kind!r} is not supported" in refused.text) == (400, True)
    assert "only text" not in refused.text
