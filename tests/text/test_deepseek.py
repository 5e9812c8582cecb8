"""What is particular to DeepSeek's formats. The tests of all families have the rest."""

import json
import logging

import pytest
from llguidance import LLTokenizer

from rimuru.engine.sample.grammars import _tokenizer_json
from rimuru.errors import StartupError
from rimuru.text import template_worker
from rimuru.text.chat import Chat, Tool, ToolChoice
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.syntax import DSML
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import ADD, PUBLISHED, TAGS, deepseek_v3, dsml, wide
from tests.support.scripted import EOS, LIMITS, save_tokenizer, user
from tests.text.test_history import calling, result, system

PORT = PUBLISHED / "deepseek-ai-DeepSeek-V4.jinja"
USER, ASSISTANT, END = (wide(f"<|{name}|>") for name in ("User", "Assistant", "end~of~sentence"))
INSTRUCTIONS = (
    'TOOLS_TEMPLATE = """Use <{dsml_token}x> {a.b} after {thinking_end_token}:\n{tool_schemas}."""\n'
)
FIRST_RELEASE = INSTRUCTIONS + 'REASONING_EFFORT_MAX = ("Most" "{{ 1 }}\\n")\n'
LATER_RELEASE = INSTRUCTIONS + 'REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "More.", "max": "Most."}'


def release(folder, encoder=None, template=""):
    """Its tokens are not special, as in DeepSeek's files."""
    folder.mkdir(exist_ok=True)
    save_tokenizer(folder, template, (), (DSML, USER, ASSISTANT, wide("<|action|>"), *TAGS[:2]))
    (folder / "config.json").write_text('{"model_type": "deepseek_v4"}')
    if encoder is not None:
        (folder / "encoding").mkdir()
        (folder / "encoding" / "encoding_dsv4.py").write_text(encoder, "utf-8-sig")
    return folder


def prompt_of(folder, defaults=None):
    prompter = Prompter(Tokenizer(folder), LIMITS, defaults)

    def prompt(messages, tools=(), **fields):
        chat = Chat(turns=read_turns(messages), tools=[Tool(**tool) for tool in tools], **fields)
        return prompter.converse(chat)[0]

    return prompt


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.mark.skipif(not PORT.exists(), reason="needs the published templates")
def test_v4s_prompts_are_those_of_the_published_port(tmp_path):
    """It gets its sentences from the port, as it would from a release."""
    port = template_worker.environment().from_string(PORT.read_text()).make_module({"messages": []})
    instructions = port.tools_header + "{tool_schemas}\n" + port.tools_footer
    efforts = {"low": "", "high": port.reasoning_effort_high, "max": port.reasoning_effort_max}
    own = prompt_of(
        release(tmp_path / "own", f"TOOLS_TEMPLATE = {instructions!r}\nREASONING_EFFORT_PROMPTS = {efforts}")
    )
    theirs = prompt_of(release(tmp_path / "port", template=PORT.read_text()))
    arguments = '{"a": 1, "note": "é\\n"}', '{"a": [true, null, {"é": "1"}]}'
    chat = [system("Rule."), *user("a"), answer("b", reasoning="hm"), *user("c"), *user("d")]
    loop = [
        *chat,
        calling(*arguments, content="So.", reasoning="oh"),
        result(0, "1"),
        result(1, "2"),
        *user("e"),
    ]
    for messages in (user("a"), chat, loop):
        for tools in ((), (ADD, ADD | {"name": "other"})):
            for fields in (
                *({"effort": effort} for effort in (None, "none", "low", "high", "max")),
                {"variables": {"thinking": True, "drop_thinking": False}},
            ):
                assert own(messages, tools, **fields) == theirs(messages, tools, **fields)


@pytest.mark.parametrize(
    ("encoder", "starts"),
    [(FIRST_RELEASE, ["", "", "", "Most{{ 1 }}\n"]), (LATER_RELEASE, ["", "More.", "More.", "Most."])],
    ids=["first", "later"],
)
def test_each_release_has_its_own_sentences_and_its_code_never_runs(tmp_path, encoder, starts):
    prompt = prompt_of(release(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')\n{encoder}"))
    for effort, start in zip(("low", "medium", "high", "max"), starts, strict=True):
        assert prompt(user("a"), effort=effort).text == f"<s>{start}{USER}a{ASSISTANT}<think>"
    shown = f"<s>Use <{DSML}x> {{a.b}} after </think>:\n{json.dumps(ADD)}.{USER}a{ASSISTANT}</think>"
    assert prompt(user("a"), [ADD]).text == shown
    assert not (tmp_path / "ran").exists()


def test_a_missing_encoder_is_logged_and_a_damaged_one_named(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        assert f"<{DSML}tool_calls>" in prompt_of(release(tmp_path))(user("a"), [ADD]).text
    assert "encoding_dsv4.py" in caplog.text
    with pytest.raises(StartupError, match=r"encoding_dsv4\.py cannot be read"):
        Tokenizer(release(tmp_path, 'TOOLS_TEMPLATE = """cut off'))


def test_past_reasoning_is_kept_only_where_there_are_tools(tmp_path):
    prompt = prompt_of(release(tmp_path, FIRST_RELEASE))
    for past in (answer("b", reasoning="hm"), answer("<think>hm</think>b")):
        messages, ending = [*user("a"), past, *user("c")], f"</think>b{END}{USER}c{ASSISTANT}<think>"
        assert prompt(messages, effort="low").text.endswith(f"a{ASSISTANT}{ending}")
        assert prompt(messages, [ADD], effort="low").text.endswith(f"a{ASSISTANT}<think>hm{ending}")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"effort": "none"}, False),
        ({"variables": {"enable_thinking": False}}, False),
        ({"effort": "none", "variables": {"thinking": True}}, True),
    ],
)
def test_a_requests_switch_goes_before_the_servers_by_either_name(tmp_path, fields, thinks):
    prompt = prompt_of(release(tmp_path, FIRST_RELEASE), {"thinking": True})
    assert prompt(user("a"), **fields).text.endswith("<think>") == thinks


def test_tokens_that_are_not_special_are_markup_to_prompts_and_grammars(tmp_path):
    prompt = prompt_of(release(tmp_path, FIRST_RELEASE))
    tokens = prompt(user(dsml({"a": 1}) + USER + wide("<|action|>"))).tokens
    assert [token for token in tokens if token > EOS] == [
        each for each in prompt(user("a")).tokens if each > EOS
    ]
    assert LLTokenizer(_tokenizer_json(tmp_path), eos_token=EOS).is_special_token(EOS + 1)


def test_without_a_choice_of_tool_the_token_in_every_tag_is_barred(speaker_of):
    speaker = speaker_of("deepseek-v4")
    assert speaker.exchange(choice=ToolChoice("none")).barred == (
        speaker.tokenizer.vocabulary.added_ids[DSML],
    )


@pytest.mark.parametrize(
    ("key", "is_string", "text", "value"),
    [
        ("other", "true", "12", "12"),
        ("other", "false", "12", 12),
        ("other", "false", json.dumps("long\n" * 30), "long\n" * 30),
        ("other", "false", "no JSON", "no JSON"),
        ("a", "true", "12", 12),
        ("note", "false", "12", "12"),
        ("note", "false", '"12"', "12"),
    ],
)
def test_a_values_mark_chooses_among_the_types_of_its_schema(speaker_of, key, is_string, text, value):
    speaker = speaker_of("deepseek-v4")
    call = dsml({key: text}).replace('string="true"', f'string="{is_string}"')
    assert speaker.parsed(speaker.exchange(effort="none"), call) == [("add", json.dumps({key: value}))]


@pytest.mark.parametrize(("name", "fenced"), [("deepseek-v3", True), ("deepseek-v3.1", False)])
def test_v3_is_shown_its_calls_as_it_writes_them_and_may_forget_their_ends(speaker_of, name, fenced):
    speaker, calls = speaker_of(name), deepseek_v3({"a": 1}, {"note": "é"}, fenced=fenced)
    exchange = speaker.exchange(
        [*user("a"), calling('{"a": 1}', '{"note": "é"}', content="So."), result(0, "1")]
    )
    assert f"[assistant]So.{calls};;" in exchange.text
    for text in (calls, calls[: calls.rindex("}") + 1], calls.partition(">")[2]):
        assert speaker.parsed(exchange, text) == [("add", '{"a": 1}'), ("add", '{"note": "é"}')]
