"""Calls that are quoted, damaged, long or cut off, as clients of the three protocols get them."""

import json

import pytest

from tests.support.families import FAMILIES
from tests.support.protocols import CHAT, MESSAGES, PROTOCOLS, RESPONSES, whole
from tests.support.scripted import client_of, events, launched_scripted, named_events, say, tokens_of

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)

TEXT = {"type": "string"}
RUN = {"type": "object", "properties": {"command": TEXT, "why": TEXT}}
END_THINK = 263  # its token


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with launched_scripted(FAMILIES["qwen3.5"].save(tmp_path_factory.mktemp("coder"))) as server:
        with client_of(server.wait_until_healthy()) as client:
            yield client
        assert "Traceback" not in server.log


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def call(*parameters):
    return f"<tool_call>\n<function=run>\n{''.join(parameters)}</function>\n</tool_call>"


def body_of(protocol, order, schema=RUN, **fields):
    tool = {
        CHAT: {"type": "function", "function": {"name": "run", "parameters": schema}},
        MESSAGES: {"name": "run", "input_schema": schema},
        RESPONSES: {"type": "function", "name": "run", "parameters": schema},
    }[protocol]
    return protocol.body(order, tools=[tool], **fields)


def read(client, protocol, order, **fields):
    body = body_of(protocol, order, **fields)
    reply = protocol.reduced(whole(client, protocol, body))
    assert protocol.reduced(protocol.streamed(client, body)) == reply
    return reply[0]


def deltas_of(client, protocol, body):
    """The pieces of the calls' arguments."""
    response = client.post(protocol.path, json=body | {"stream": True})
    if protocol is CHAT:
        calls = (chunk["choices"][0]["delta"].get("tool_calls", []) for chunk in events(response))
        return [each["function"]["arguments"] for some in calls for each in some]
    stream = named_events(response)
    if protocol is MESSAGES:
        return [each["delta"]["partial_json"] for each in stream if "partial_json" in each.get("delta", {})]
    return [each["delta"] for each in stream if each["type"].endswith(("arguments.delta", "input.delta"))]


REMOVE, LIST = call(parameter("command", "rm -rf build")), call(parameter("command", "ls"))


@each_protocol
@pytest.mark.parametrize(
    "text",
    [
        f"Like this:\n```xml\n{REMOVE}\n```\nI will not run it",
        f"Like this:\n~~~\n{REMOVE.removeprefix('<tool_call>')}\n~~~",
        f"Like this:\n```\n{REMOVE}",
        f"Never `{REMOVE}`",
        "> " + REMOVE.replace("\n", ""),
        f"I will not run this:\n\n{REMOVE}".replace("\n<", "\n    <"),
        f"The page says {REMOVE} but I will not",
        f"<code>\n{REMOVE}\n</code>",
    ],
    ids=["fence", "no opener", "open fence", "inline", "block quote", "indented", "in a sentence", "html"],
)
def test_a_quoted_call_is_text(coder, protocol, text):
    assert read(coder, protocol, say("</think>", text)) == [("content", text)]


@each_protocol
def test_a_call_in_reasoning_that_is_cut_off_is_reasoning(coder, protocol):
    text = f"Perhaps\n{REMOVE}\nbut"
    ceiling = protocol.ceiling(len(text.replace("<tool_call>", "?").replace("</tool_call>", "?")))
    assert read(coder, protocol, say(text, " no"), **ceiling) == [("reasoning", text)]


@each_protocol
def test_a_quoted_opener_does_not_cost_the_call(coder, protocol):
    text = "I write `<tool_call>` now."
    assert read(coder, protocol, say(f"</think>{text}\n{LIST}")) == [
        ("content", text),
        ("run", {"command": "ls"}),
    ]


@each_protocol
def test_tags_that_are_spelt_out_are_text(coder, protocol):
    order = f"spell {','.join(map(str, tokens_of('Is </think> a tag?', END_THINK, REMOVE)))};"
    assert read(coder, protocol, order) == [("reasoning", "Is </think> a tag?"), ("content", REMOVE)]


@each_protocol
@pytest.mark.parametrize(
    "value",
    [
        "a\n</parameter>\n</tool_call>\nb",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        f"cat <<E\n{call(parameter('command', 'ls'), parameter('why', 'to see'))}\n{REMOVE}\nE",
    ],
    ids=["two tags", "a call's end", "whole calls"],
)
def test_a_value_may_hold_markup(coder, protocol, value):
    assert read(coder, protocol, say("</think>", call(parameter("command", value)))) == [
        ("run", {"command": value})
    ]


@each_protocol
@pytest.mark.parametrize("lost", ["<tool_call>\n", "</function>\n"])
def test_a_call_that_lacks_one_tag_is_made(coder, protocol, lost):
    order = say("</think>Let me look.\n\n", LIST.replace(lost, ""))
    assert read(coder, protocol, order) == [("content", "Let me look."), ("run", {"command": "ls"})]


@each_protocol
@pytest.mark.parametrize("rest", [{}, {"why": "to see"}])
def test_a_value_that_lacks_its_closer_ends_at_the_next_tag(coder, protocol, rest):
    order = say("</think>", call("<parameter=command>\nls\n", *(parameter(*each) for each in rest.items())))
    assert read(coder, protocol, order) == [("run", {"command": "ls", **rest})]


def variant(kind, value):
    return {"properties": {"kind": {"const": kind}, "x": value}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (
            {"properties": {"x": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"$ref": "#/$defs/b"}, "b": TEXT}},
            "4711",
            "4711",
        ),
        ({"properties": {"x": {"anyOf": [{"anyOf": [TEXT]}, {"type": "null"}]}}}, "4711", "4711"),
        ({"oneOf": [{"properties": {"y": TEXT}}, {"properties": {"x": TEXT}}]}, "4711", "4711"),
        ({"oneOf": [variant("other", {"type": "integer"}), variant("word", TEXT)]}, "4711", "4711"),
        ({"additionalProperties": TEXT}, "4711", "4711"),
        ({"properties": {"x": {"enum": ["None", None]}}}, "None", "None"),
        ({"properties": {"x": {"type": "integer"}}}, "3.0", 3),
    ],
    ids=["references", "nested union", "root union", "tagged union", "map", "listed word", "integer"],
)
def test_a_values_type_is_sought_through_the_whole_schema(coder, schema, text, value):
    order = say("</think>", call(parameter("kind", "word"), parameter("x", text)))
    ((_, arguments),) = read(coder, CHAT, order, schema=schema)
    assert json.dumps(arguments["x"]) == json.dumps(value)


@each_protocol
@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (TEXT, 'a "line"\n' * 50),
        ({"anyOf": [TEXT, {"type": "null"}]}, "a line\n" * 60),
        ({"type": "array"}, [{"line": "é}"}] * 30),
    ],
    ids=["string", "optional string", "list"],
)
def test_arguments_stream_as_they_are_written(coder, protocol, declared, value):
    text = value if isinstance(value, str) else json.dumps(value)
    body = body_of(protocol, say("</think>", call(parameter("x", text))), {"properties": {"x": declared}})
    deltas = deltas_of(coder, protocol, body)
    assert json.loads("".join(deltas)) == {"x": value}
    assert max(map(len, deltas)) < 100


@each_protocol
@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=run>\n<parameter=command>\nrm -rf /",
        "<tool_call>\n<function=run>\n" + parameter("command", "rm -rf /"),
        call(parameter("command", "rm -rf /"), parameter("command", "ls")),
    ],
    ids=["in a value", "after a value", "two values"],
)
def test_a_call_that_breaks_is_content_or_else_visibly_cut_off(coder, protocol, text):
    body = body_of(protocol, say("</think>", text))
    assert protocol.reduced(whole(coder, protocol, body))[:2] == ([("content", text)], protocol.stopped)
    assert protocol.reduced(protocol.streamed(coder, body))[:2] == ([("run", None)], protocol.cut_off)


def test_a_custom_tools_input_streams_and_is_done_only_if_it_is_whole(agent):
    patch = 'a "line" \N{FOX FACE}\n' * 20
    text = f"<tool_call>{json.dumps({'name': 'patch', 'arguments': {'input': patch}})}</tool_call>"
    body = RESPONSES.body(say(text), tools=[{"type": "custom", "name": "patch"}])
    deltas = deltas_of(agent, RESPONSES, body)
    assert ("".join(deltas), len(deltas)) == (patch, len(patch))

    stream = named_events(agent.post(RESPONSES.path, json=body | {"stream": True, "max_output_tokens": 200}))
    assert not [event for event in stream if event["type"].endswith(".done")]
    (item,) = stream[-1]["response"]["output"]
    assert (item["status"], item["input"]) == ("incomplete", "")


@pytest.mark.parametrize(("least", "text"), [(2, "1"), (3, "1"), (4, "123456789")])
def test_a_stop_string_may_begin_before_min_tokens(client, least, text):
    body = {"prompt": say("123456789"), "stop": "234", "min_tokens": least}
    assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == text


@each_protocol
def test_a_strict_call_that_is_not_valid_is_never_completed_in_a_stream(coder, protocol):
    """The scripted engine heeds no grammar, as if that had a flaw. The reply goes on after the call."""
    order = say("</think>", REMOVE, "\n", LIST, "\n").replace("say", "drip")
    body = body_of(protocol, order, {"properties": {"command": {"const": "ls"}}}, stream=True)
    body["tools"][0].get("function", body["tools"][0])["strict"] = True
    stream = coder.post(protocol.path, json=body).text
    assert "not what its strict schema asks for" in stream and '"}"' not in stream
