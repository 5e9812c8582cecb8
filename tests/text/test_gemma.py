"""What is particular to Gemma 4's format. The other tests of this folder cover it with every family's."""

import json

import pytest

from rimuru.text.chat import ToolChoice
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import GEMMA
from tests.support.scripted import save_tokenizer, user

QUOTE = '<|"|>'
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
ANSWERED = [
    *user("hi"),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]


def call(arguments):
    return f"<|tool_call>call:add{{{arguments.replace('~', QUOTE)}}}<tool_call|>"


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("", {}),
        ('a:[1,{b:[],c:~}],\\n"~},true],d:-1.5', {"a": [1, {"b": [], "c": '}],\\n"'}, True], "d": -1.5}),
        (' ~a:b~ : None, "c": "x\\ny", two words:~~,', {"a:b": None, "c": "x\ny", "two words": ""}),
    ],
)
def test_arguments_become_json(speaker_of, written, arguments):
    speaker = speaker_of("gemma 4")
    expected = [("add", json.dumps(arguments))]
    assert speaker.parsed(speaker.exchange(), call(written), range(80)) == expected


@pytest.mark.parametrize(
    "written", ["a", "a:word", "a:~x", "a:1 b:2", "a:[1}", "a:1},b:2", "a:" + "[" * 5000]
)
def test_a_malformed_call_comes_as_content(speaker_of, written):
    speaker = speaker_of("gemma 4")
    assert speaker.parsed(speaker.exchange(), call(written)) == [("content", call(written))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel>thought\n<channel|>Yes.<channel|>", [("content", "Yes.")]),
        ("A<|channel>thought\nhm<channel|>B", [("content", "A"), ("reasoning", "hm"), ("content", "B")]),
        (f"<|channel>thought\nhm\n{call('a:1')}", [("reasoning", "hm"), ("add", '{"a": 1}')]),
    ],
)
def test_a_channel_may_open_anywhere_and_never_shows(speaker_of, text, expected):
    speaker = speaker_of("gemma 4")
    assert speaker.reply(speaker.exchange(), text) == (expected, "stop")


def test_what_was_said_before_a_call_stays_before_it(speaker_of):
    messages = [ANSWERED[0], ANSWERED[1] | {"content": "Adding."}, ANSWERED[2]]
    text = speaker_of("published gemma 4").exchange(messages).text
    assert f"<|turn>model\nAdding.{call('a:1')}<|tool_response>" in text
    assert text.endswith("<tool_response|>")


@pytest.mark.parametrize(("thinks", "ending"), [(True, ""), (False, "<channel|>")])
def test_a_grammar_after_a_result_knows_whether_reasoning_comes(speaker_of, thinks, ending):
    exchange = speaker_of("published gemma 4").exchange(
        ANSWERED, choice=ToolChoice("required"), variables={"enable_thinking": thinks}
    )
    assert exchange.text.endswith(f"<tool_response|><|channel>thought\n{ending}")
    assert bool(exchange.form.after_tokens) == thinks


def test_the_model_is_shown_every_parameter(speaker_of):
    point = {"type": "object", "properties": {"type": {"type": "string"}}, "required": ["type"]}
    properties = {
        "description": {"type": ["string", "null"], "description": "Why."},
        "points": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/point"}}, {"type": "null"}]},
        "size": {"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["all"]}]},
    }
    tool = {
        "name": "f",
        "description": "",
        "parameters": {"properties": properties, "$defs": {"point": point}},
    }
    speaker = speaker_of("published gemma 4")
    text = speaker.tokenizer.escaper.unescape(speaker.exchange(tools=[tool]).text).replace(QUOTE, "~")
    assert (
        "properties:{description:{description:~Why.~,nullable:true,type:~STRING~},"
        "points:{items:{properties:{type:{type:~STRING~}},required:[~type~],type:~OBJECT~},"
        "nullable:true,type:~ARRAY~},"
        'size:{description:~(number | "all")~,type:~INTEGER|STRING~}},type:~OBJECT~}}<tool|>'
    ) in text


def test_a_raw_prompt_begins_with_one_bos(tmp_path):
    settings = save_tokenizer(tmp_path, "{{ messages }}", (*GEMMA, "<bos>")) / "tokenizer_config.json"
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored | {"post_processor": None}))
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"bos_token": "<bos>"}))
    tokenizer = Tokenizer(tmp_path)
    bare, bos = tokenizer.encode("hi", False), tokenizer.vocabulary.added_ids["<bos>"]
    assert tokenizer.encode("hi", True) == tokenizer.encode("<bos>hi", True) == [bos, *bare]
