"""Whatever the protocols allow reaches the prompt, in order and whole, in every family."""

import itertools
import json
import logging

import pytest

from rimuru.errors import RequestError
from rimuru.text.chat import Chat, Tool, ToolChoice
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import ADD, FAMILIES, HARMONY, PUBLISHED, TAGS
from tests.support.scripted import LIMITS, save_tokenizer, user

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
# Like Qwen3.5's and Mistral's together, it takes only the usual order.
STRICT = (
    "{% set talk = messages | rejectattr('role', 'in', ['system', 'tool'])"
    " | rejectattr('tool_calls') | list %}"
    "{% if not talk %}{{ raise_exception('no user') }}{% endif %}{% for message in talk %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('order') }}{% endif %}"
    "{% endfor %}{% for message in messages %}[{{ message.role }}]{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
SOURCES = {
    "strict": STRICT,
    **{name: family.template for name, family in FAMILIES.items() if isinstance(family.template, str)},
    # Kimi's changes a list, which the sandbox forbids here as it does in transformers.
    **{path.name: path.read_text() for path in sorted(PUBLISHED.glob("*.jinja")) if "Kimi" not in path.name},
}
THINKING = [name for name, source in SOURCES.items() if "</think>" in source]


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory):
    prompters = {}

    def prompt_of(source, messages, tools=(ADD,), **fields):
        if source not in prompters:
            tokens = (HARMONY, ()) if "<|start|>" in source else ((), TAGS)
            folder = save_tokenizer(tmp_path_factory.mktemp("model"), source, *tokens)
            prompters[source] = Prompter(Tokenizer(folder), LIMITS)
        chat = Chat(turns=read_turns(messages), tools=[Tool(**tool) for tool in tools], **fields)
        return prompters[source].converse(chat)[0].text

    return prompt_of


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*numbers):
    calls = [{"id": f"c{n}", "function": {"name": "add", "arguments": {"a": 4400 + n}}} for n in numbers]
    return said("assistant", None, tool_calls=calls)


def result(number):
    return said("tool", f"RESULT-{number}", tool_call_id=f"c{number}")


def assert_in_order(text, *words):
    positions = [text.index(word) for word in words]
    assert positions == sorted(positions)


@pytest.mark.parametrize("name", SOURCES)
def test_results_follow_the_order_of_their_calls(prompt_of, name):
    prompts = {
        prompt_of(SOURCES[name], [*user("a"), calling(1, 2, 3), *map(result, order)])
        for order in itertools.permutations([1, 2, 3])
    }
    assert len(prompts) == 1
    assert_in_order(prompts.pop(), "RESULT-1", "RESULT-2", "RESULT-3")


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ([calling(1, 2), result(2)], ["[no result]", "RESULT-2"]),
        ([calling(1), calling(2), result(2), result(1)], ["RESULT-1", "RESULT-2"]),
        ([calling(1, 2), result(2), *user("ASIDE"), result(1)], ["RESULT-1", "RESULT-2", "ASIDE"]),
        ([calling(1, 2), result(2), result(9), result(8)], ["RESULT-9", "RESULT-2", "RESULT-8"]),
        ([calling(1, 1), result(1) | {"content": "FIRST"}, result(1)], ["FIRST", "RESULT-1"]),
    ],
    ids=["one is missing", "calls in two messages", "a message between", "unknown ids", "one id twice"],
)
@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_no_result_takes_the_place_of_another(prompt_of, name, later, words):
    assert_in_order(prompt_of(SOURCES[name], [*user("a"), *later]), *words)


@pytest.mark.parametrize("name", SOURCES)
def test_any_order_of_roles_reaches_the_prompt(prompt_of, name):
    rule, asked, answered = said("system", "RULE"), said("user", "ASKED"), said("assistant", "ANSWERED")
    for messages in (
        [rule, calling(1), result(1)],
        [rule],
        [rule, result(1), asked],
        [answered, asked, said("user", "AGAIN")],
        [asked, answered, said("assistant", "MORE"), said("critic", "REMARK")],
        [asked, calling(1), result(1), said("user", "AGAIN")],
    ):
        words = [message["content"] or "4401" for message in messages]
        assert_in_order(prompt_of(SOURCES[name], messages), *words)


def test_the_parts_and_roles_that_vllm_takes_are_read(prompt_of):
    thought = {"type": "thinking", "thinking": "hm", "closed": True}
    messages = [
        said("critic", ["a", {"type": "input_text", "text": "b"}, {"text": "c"}]),
        said("assistant", [thought, {"type": "output_text", "text": "d"}]),
        said("function", None, name="add"),
    ]
    expected = "[user]critic:\na\nb\nc;;[assistant]<think>hm</think>d;;[tool];;[assistant]"
    assert prompt_of(SOURCES["qwen3"], messages, ()) == expected


def test_arguments_that_were_cut_off_are_shown_as_none_and_logged(prompt_of, caplog):
    broken = calling(*range(7))
    broken["tool_calls"][6]["function"]["arguments"] = '{"path": "/srv/no'
    with caplog.at_level(logging.WARNING):
        assert '{"name": "add", "arguments": {}}' in prompt_of(SOURCES["qwen3"], [*user("a"), broken])
    assert "messages[1].tool_calls[6].function.arguments is not a JSON object" in caplog.text
    assert "/srv" not in caplog.text


@pytest.mark.parametrize(
    "messages",
    [
        [*user([IMAGE]), *user("What is it?")],
        [said("system", [IMAGE]), *user("What is it?")],
        [*user("a"), said("assistant", "b"), *user([{"image_url": "data:,"}]), said("critic", "c")],
    ],
)
def test_an_image_anywhere_in_the_newest_turn_is_refused(prompt_of, messages):
    for prefill, ending in (([], "ask"), ([said("assistant", "It is")], "continue")):
        with pytest.raises(RequestError, match="take the image out"):
            prompt_of(SOURCES["qwen3"], [*messages, *prefill], ending=ending)


def test_parts_are_counted_before_they_are_read():
    with pytest.raises(RequestError, match="over 30000 parts"):
        read_turns(user([{"type": "text", "text": "a"}] * 30) * 1001)
    assert len(read_turns(user(["a"] * 30_000))[0].parts) == 30_000


def test_half_a_character_reads_as_the_replacement_character(prompt_of):
    call = {"function": {"name": "add", "arguments": r'{"note": "\ud83d \ud83d\ude00 \\ud83d\ude00"}'}}
    text = prompt_of(SOURCES["qwen3"], [*user("a\ud83d"), said("assistant", None, tool_calls=[call])])
    assert "[user]a\ufffd;;" in text
    assert json.dumps("\ufffd \U0001f600 \\ud83d\ufffd", ensure_ascii=False) in text


@pytest.mark.parametrize("name", SOURCES)
def test_the_choice_of_tool_leaves_the_prompt_as_it_is(prompt_of, name):
    tools = [ADD, ADD | {"name": "other"}]
    shown = prompt_of(SOURCES[name], user("a"), tools)
    for choice in (ToolChoice("none"), ToolChoice("auto", ["other"]), ToolChoice("required")):
        assert prompt_of(SOURCES[name], user("a"), tools, choice=choice).startswith(shown)


REFUSING = (
    "{% if reasoning_effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no such effort') }}"
    "{% endif %}{{ reasoning_effort }}"
)


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (REFUSING, "low low low medium xhigh xhigh xhigh"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        ("{{ reasoning_effort if reasoning_effort in ('high', 'max') else '-' }}", "- - - - high max max"),
        ("{{ reasoning_effort }}", "low low low medium high high high"),
    ],
    ids=["refuses others", "defaults to its highest", "defaults to its lowest", "prints any"],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(prompt_of, source, levels):
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    assert [prompt_of(source, user("a"), (), effort=each) for each in efforts] == levels.split()


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("effort", [None, "none"])
def test_a_prefill_with_a_think_block_stands_as_it_was_written(prompt_of, name, effort):
    def prompt(content, **fields):
        messages = [*user("ASKED"), said("assistant", content, **fields)]
        return prompt_of(SOURCES[name], messages, (), ending="continue", effort=effort).partition("ASKED")[2]

    for written in ("<think>Easy.</think>", "<think>", "<think>\nFirst, ", "<think>a</think>\n\nThe\n"):
        assert prompt(written).endswith(written)
        assert prompt(written).count("think>") == written.count("think>")
    assert prompt("", reasoning="First, ").partition("<think>")[2].lstrip() == "First, "
    assert prompt("```json\n").endswith("```json\n")


def test_a_reply_goes_on_inside_or_after_the_prefills_reasoning(speaker):
    if not speaker.family.thought:
        pytest.skip("does not reason")
    rest = speaker.family.thought.partition("hm")[2] + speaker.family.answer
    for prefill in (said("assistant", "<think>h"), said("assistant", "", reasoning="h")):
        exchange = speaker.exchange([*user("a"), prefill], tools=[], ending="continue")
        assert exchange.text.endswith("h")
        assert speaker.reply(exchange, f"m{rest}Yes.")[0] == [("reasoning", "m"), ("content", "Yes.")]
    for prefill in (said("assistant", "<think>hm</think>Y"), said("assistant", "Y", reasoning="hm")):
        exchange = speaker.exchange([*user("a"), prefill], tools=[], ending="continue")
        assert "hm" in exchange.text[-60:] and exchange.text.endswith("Y")
        assert speaker.reply(exchange, "es.")[0] == [("content", "es.")]


def test_a_prefill_never_loses_its_calls(prompt_of):
    with pytest.raises(RequestError, match="tool calls cannot be continued"):
        prompt_of(SOURCES["qwen3"], [*user("a"), calling(1)], ending="continue")


PLACE = {"type": "object", "properties": {"city": {"type": "string"}, "lat": {"type": "number"}}}
TRIP = {
    "$defs": {
        "Place": PLACE | {"required": ["city"], "description": "Where."},
        "Leg": {"properties": {"next": {"$ref": "#/$defs/Leg"}}},
    },
    "properties": {
        "origin": {"$ref": "#/$defs/Place"},
        "stops": {"type": "array", "items": {"allOf": [{"$ref": "#/properties/origin"}]}},
        "unit": {"anyOf": [{"enum": ["km", "mi"]}, {"type": "null"}], "default": None},
        "seats": {"type": "integer", "enum": [1, 2], "default": 1},
        "legs": {"$ref": "#/$defs/Leg"},
    },
    "required": ["origin"],
}
# As gpt-oss's does, it writes a result as JSON, and copies a type that is a list.
TYPED = (
    "{% for tool in tools or [] %}{% for name, each in tool.function.parameters.properties.items() %}"
    "{{ name }}{{ '?' if name not in tool.function.parameters.required }}: "
    "{{ each.type[0] if each.type and each.type is not string else 'any' }},{% endfor %}{% endfor %}"
    "{% for message in messages %}<|start|><|channel|><|message|>"
    "{{ message.content | tojson if message.role == 'tool' else message.content }}<|end|>{% endfor %}"
)


@pytest.mark.parametrize("source", [TYPED, SOURCES.get("gpt-oss.jinja")], ids=["own", "published"])
def test_harmony_shows_a_result_as_it_is_and_names_every_field(prompt_of, source):
    if source is None:
        pytest.skip("needs the published templates")
    written = 'It said "no".\nC:\\new'
    messages = [*user("a"), calling(1), result(1) | {"content": written}]
    text = prompt_of(source, messages, [ADD | {"parameters": TRIP}])
    place = "{\ncity: string,\nlat?: number,\n}"
    assert f"<|message|>{written}<|end|>" in text
    for line in (f"origin: {place}", f"stops?: {place}[]", 'unit?: "km" | "mi" | null', "seats?: 1 | 2"):
        assert f"{line}," in text
    assert "legs?: {\nnext?: Leg,\n}," in text
    either = {"oneOf": [PLACE | {"required": ["city"]}, {"properties": {"city": {"type": "null"}}}]}
    assert "city?: string | null," in prompt_of(source, user("a"), [ADD | {"parameters": either}])


def test_references_that_multiply_make_a_short_prompt(prompt_of):
    twice = {
        f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}} for n in range(400)
    }
    parameters = {"$defs": twice, "$ref": "#/$defs/d0"}
    assert len(prompt_of(TYPED, user("a"), [ADD | {"parameters": parameters}])) < 10_000
    nested = {"description": "LONG"}
    for _ in range(10):
        nested = {"properties": {"a": nested}}
    for depth in range(10):
        nested["properties"][f"copy{depth}"] = {"$ref": "#" + "/properties/a" * (depth % 9 + 1)}
    assert prompt_of(TYPED, user("a"), [ADD | {"parameters": nested}]).count("LONG") == 8
