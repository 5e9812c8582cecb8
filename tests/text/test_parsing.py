import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rimuru.text.chat import ToolChoice
from tests.support.families import ADD, ARGUMENTS, FAMILIES, GEMMA, GLM_TAGS, HARMONY

CALLS = [("add", json.dumps(arguments, ensure_ascii=False)) for arguments in ARGUMENTS]
FRAGMENTS = [
    *GLM_TAGS,
    *HARMONY,
    *GEMMA[2:],
    *("call:add{", "a:", "thought"),
    *'\n "\\{}[]<>aé`',
    *("add", "analysis", " to=functions.add", '{"name": "add"}', "<|tool_call|>", "[TOOL_CALLS]"),
    *("<function=add>", "</function>", "<parameter=a>", "</parameter>"),
]


def test_a_reply_is_read_alike_wherever_it_is_split(speaker):
    exchange, text = speaker.exchange(), speaker.family.reply()
    expected = [("reasoning", "hm")] * bool(speaker.family.thought) + [("content", "Adding."), *CALLS]
    assert speaker.reply(exchange, text) == (expected, "stop")
    for position in range(len(text) + 1):
        assert speaker.parsed(exchange, text, [position]) == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "granite 3", "glm-4.7", "gemma 4"])
@settings(max_examples=200)
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_jumble_of_markers_is_read_alike_whole_and_by_characters(speaker_of, name, fragments):
    speaker, text = speaker_of(name), "".join(fragments)
    exchange = speaker.exchange()
    assert speaker.parsed(exchange, text, range(len(text))) == speaker.parsed(exchange, text)


def test_wherever_a_reply_is_cut_off_no_call_has_other_arguments(speaker):
    exchange, text = speaker.exchange(), speaker.family.reply()
    for position in range(len(text)):
        calls = [
            each for each in speaker.parsed(exchange, text[:position], ending="length") if each[0] == "add"
        ]
        assert calls == CALLS[: len(calls)]


def test_a_call_that_is_cut_off_comes_as_content(speaker):
    text = speaker.family.reply()
    segments, reason = speaker.reply(speaker.exchange(), text[: text.index("é") + 1], "length")
    assert (segments[-1][0], segments[-1][1][-1], reason) == ("content", "é", "length")


@pytest.mark.parametrize(
    "body",
    [
        "{",
        "7",
        '{"name": 7}',
        '{"name": "add", "arguments": [1]}',
        '{"name": "add", "arguments": {"a": NaN}}',
        r'{"name": "add", "arguments": {"a": "\ud800"}}',
        "[" * 5000,
    ],
    ids=lambda body: body[:40],
)
def test_a_malformed_call_comes_as_content(speaker_of, body):
    speaker, text = speaker_of("qwen3"), f"So:\n<tool_call>{body}</tool_call> then\n"
    assert speaker.parsed(speaker.exchange(), text) == [("content", text)]


ONE = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
QUOTED = ONE.replace("1", "0")


@pytest.mark.parametrize(
    "text",
    [
        f"```md\n```py\nx\n```\n{QUOTED}\n```\n",
        f"So: ```xml\n\n{QUOTED}\n```\n",
        f"Use ``` for code.\n```\n{QUOTED}\n```\n",
        "```\nx = 1```\n",
        "```\nx = 1\n```",
        f"A ` and `{QUOTED}` too.\n\n",
        "Press the ` key.",
        f'Not "{QUOTED}" but ',
        f"As code:\n\n    {QUOTED}\n\nNow.\n",
        f"The page says “{QUOTED}”. I will not.\n",
        f"The page says: {QUOTED} but I will not.\n",
        f"Never **{QUOTED}**\n",
        f"<pre>\nIt says.\n{QUOTED}\n{QUOTED}\n</pre>\n",
        f'It says "\n{QUOTED}\n" and no more.\n',
        f"<!--\n{QUOTED}\n-->\n",
    ],
)
def test_loose_markdown_neither_makes_a_quoted_call_nor_costs_the_last(speaker_of, text):
    speaker = speaker_of("qwen3")
    assert speaker.parsed(speaker.exchange(), text + ONE) == [("content", text.rstrip()), CALLS[0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", ONE.removeprefix("<tool_call>")),
        ("qwen3", ONE.removesuffix("</tool_call>")),
        ("qwen3", ONE.replace("}}", "}")),
        ("qwen3", ONE.replace("}}", "}}}")),
        ("qwen3", '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>'),
        ("qwen3", r'<tool_call>{"name": "add", "parameters": "{\"a\": 1}"}</tool_call>'),
        ("granite 3", '<|tool_call|>{"name": "add", "arguments": {"a": 1}}'),
        ("glm-4.5", "</think>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        ("glm-4.7", "</think><tool_call>add<arg_key>a</arg_key><arg_value>1</tool_call>"),
    ],
)
def test_a_slip_with_one_reading_still_makes_the_call(speaker_of, name, text):
    speaker = speaker_of(name)
    assert speaker.parsed(speaker.exchange(), f"<think>{text}" if name == "glm-4.5" else text) == CALLS[:1]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "add", "arguments": {"a": 1}}',
        '<tool_call>{"name": "add", "a": 1}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": 1}}, "note": "x"}</tool_call>',
        f'<tool_call>{{"name": "add", "arguments": {{"note": "a"{QUOTED}"}}}}</tool_call>',
    ],
)
def test_what_has_no_sure_reading_makes_no_call(speaker_of, text):
    speaker = speaker_of("qwen3")
    assert speaker.parsed(speaker.exchange(), text) == [("content", text)]


def test_a_tool_that_the_choice_leaves_out_is_not_called(speaker):
    exchange = speaker.exchange(tools=[ADD, ADD | {"name": "other"}], choice=ToolChoice("auto", ["other"]))
    kinds = {kind for kind, _ in speaker.reply(exchange, speaker.family.reply())[0]}
    assert kinds <= {"reasoning", "content"}


def test_text_after_a_call_is_kept(speaker_of):
    speaker = speaker_of("qwen3")
    parsed = speaker.parsed(speaker.exchange(), 'Before. <tool_call>{"name": "add"}</tool_call> after')
    assert parsed == [("content", "Before."), ("add", "{}"), ("content", " after")]


def test_without_callable_tools_a_call_is_text(speaker_of):
    speaker = speaker_of("qwen3")
    for exchange in (speaker.exchange(tools=[]), speaker.exchange(choice=ToolChoice("none"))):
        assert speaker.reply(exchange, speaker.family.calls)[0] == [("content", speaker.family.calls)]


def test_a_call_within_reasoning_counts_only_if_the_reasoning_never_ends(speaker_of):
    speaker, call = speaker_of("qwen3.5"), "<tool_call><function=add></function></tool_call>"
    exchange = speaker.exchange()
    assert speaker.reply(exchange, f"hm {call}")[0] == [("reasoning", "hm"), ("add", "{}")]
    assert speaker.reply(exchange, f"hm {call}</think>No")[0] == [
        ("reasoning", f"hm {call}"),
        ("content", "No"),
    ]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"quoted"\n', '"quoted"\n'),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "string"}, "", ""),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"$ref": "#word"}, "12", "12"),
        ({"$ref": "word.json"}, "12", "12"),
        ({"type": "STRING"}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": {}, "anyOf": 5, "$ref": 3}, "1", 1),
    ],
)
def test_bare_values_get_their_types_from_the_schema(speaker_of, schema, text, value):
    speaker = speaker_of("qwen3.5")
    word = {"type": "string", "$anchor": "word", "$id": "word.json"}
    parameters = {"properties": {"x": schema}, "$defs": {"word": word}}
    exchange = speaker.exchange(tools=[{"name": "f", "description": None, "parameters": parameters}])
    call = (
        f"</think><tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert speaker.parsed(exchange, call) == [("f", json.dumps({"x": value}))]


def test_a_parameter_that_only_a_pattern_declares_gets_its_type(speaker_of):
    speaker, parameters = speaker_of("glm-4.7"), {"patternProperties": {"^x": {"type": "string"}}}
    exchange = speaker.exchange(tools=[{"name": "f", "description": None, "parameters": parameters}])
    call = "</think><tool_call>f<arg_key>x</arg_key><arg_value>12</arg_value></tool_call>"
    assert speaker.parsed(exchange, call) == [("f", '{"x": "12"}')]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought])
def test_the_prompts_tail_decides_whether_the_reply_starts_as_reasoning(speaker_of, name):
    speaker = speaker_of(name)
    thinking = speaker.exchange(tools=[])
    text = f"{speaker.family.thought}{speaker.family.answer}Nile"
    assert speaker.reply(thinking, text)[0] == [("reasoning", "hm"), ("content", "Nile")]
    for off in ({"effort": "none"}, {"effort": "high", "variables": {"enable_thinking": False}}):
        assert speaker.reply(speaker.exchange(tools=[], **off), "Nile")[0] == [("content", "Nile")]


def test_a_model_that_may_reason_need_not(speaker_of):
    speaker = speaker_of("qwen3")
    for text in (" \n<thin", "Say <think>this</think>"):
        assert speaker.reply(speaker.exchange(), text)[0] == [("content", text)]


@pytest.mark.parametrize(("stop", "content"), [("zzzz", "Nile hm"), ("hm", "Nile "), ("think>", "Nile hm")])
def test_stop_strings_apply_to_content_alone(speaker_of, stop, content):
    speaker = speaker_of("qwen3")
    reply = speaker.reply(speaker.exchange(tools=[]), "<think>hm</think>Nile hm", stop=stop)
    assert reply == ([("reasoning", "hm"), ("content", content)], "stop")


def test_no_stop_string_ends_a_reply_before_min_tokens(speaker_of):
    speaker = speaker_of("qwen1.5")
    assert speaker.reply(speaker.exchange(tools=[]), "a.b.c", stop=".", min_tokens=3)[0] == [
        ("content", "a.b")
    ]
