"""The grammars that bind calls and answers, run through llguidance."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from rimuru.sampling import StructuredOutputsParams
from rimuru.text.chat import ToolChoice
from tests.support.families import ADD
from tests.support.scripted import EOS

OTHER = {"name": "other", "description": None, "parameters": None}


def allows(speaker, exchange, text):
    """`text` is what follows the reasoning."""
    tokenizer = LLTokenizer(speaker.tokenizer.vocabulary.backend.to_str(), eos_token=EOS)
    matcher = LLMatcher(tokenizer, exchange.form.grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = speaker.tokenizer.encode(text, False)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def calls_of(speaker):
    """As the family writes them after its reasoning. A bound reply in Harmony holds one."""
    calls = speaker.family.calls.replace("é</tool_call>", "é")
    return f"<|start|>assistant{calls.partition('<|call|>')[0]}" if speaker.family.answer else calls


def answer_of(speaker, text):
    return f"<|start|>assistant{speaker.family.answer}{text}" if speaker.family.answer else text


def test_a_required_call_must_fit_one_of_the_tools(speaker):
    exchange, calls = speaker.exchange(tools=[OTHER, ADD], choice=ToolChoice("required")), calls_of(speaker)
    assert allows(speaker, exchange, calls)
    for wrong in ("", answer_of(speaker, "No."), calls.replace("add", "sub"), calls.replace("1", '"x"')):
        assert not allows(speaker, exchange, wrong)


def test_a_named_call_is_one_call_of_that_tool(speaker):
    calls = calls_of(speaker)
    exchange = speaker.exchange(tools=[OTHER, ADD], choice=ToolChoice("required", ["other"]))
    assert "Adds." in exchange.text
    assert not allows(speaker, exchange, calls)
    single = speaker.exchange(choice=ToolChoice("required", ["add"], parallel=False))
    assert allows(speaker, single, calls) == bool(speaker.family.answer)


@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ({"json": {"type": "array", "items": {"type": "integer"}}}, "[1, 2]", '["a"]'),
        ({"json_object": True}, '{"a": 1}', "[]"),
        ({"regex": "a/\\/\n\\\\/b+"}, "a//\n\\/bb", "a"),
        ({"choice": ['say "é"', "no"]}, 'say "é"', "yes"),
        ({"grammar": 'start: "a" rule0\nrule0: "b"'}, "ab", "b"),
    ],
    ids=["json", "json_object", "regex", "choice", "grammar"],
)
def test_beside_tools_a_bound_reply_is_a_call_or_the_answer(speaker, form, right, wrong):
    exchange = speaker.exchange(form=StructuredOutputsParams(**form))
    assert allows(speaker, exchange, calls_of(speaker))
    assert allows(speaker, exchange, answer_of(speaker, right))
    assert not allows(speaker, exchange, answer_of(speaker, wrong))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "granite 3", "deepseek-v4", "deepseek-v3.1"])
def test_a_strict_tool_binds_calls_and_leaves_text_free(speaker_of, name):
    speaker = speaker_of(name)
    exchange, calls = speaker.exchange(tools=[ADD | {"strict": True}]), calls_of(speaker)
    assert allows(speaker, exchange, answer_of(speaker, "Any <text> at\nall"))
    assert allows(speaker, exchange, calls if speaker.family.answer else f"Adding.\n{calls}")
    assert not allows(speaker, exchange, calls.replace("1", '"x"'))


def test_a_model_that_reasons_is_bound_once_it_has_and_surely_begins_to(speaker):
    form = StructuredOutputsParams(json_object=True)
    is_gemma = "<|channel>" in speaker.family.thought  # which reasons only when asked
    exchange = speaker.exchange(tools=[], form=form, effort="high" if is_gemma else None)
    if speaker.family.thought:
        opening, end = (
            ("analysis<|message|>", "<|end|>") if speaker.family.answer else ("<think>", "</think>")
        )
        if is_gemma:
            opening, end = "<|channel>thought", "<channel|>"
        assert exchange.text.rstrip().endswith(opening)
        assert exchange.form.after_tokens == speaker.tokenizer.encode(end, False)
        text = json.dumps({"a": "<think>"})
        reply, _ = speaker.reply(exchange, f"hm{end}{answer_of(speaker, text)}")
        assert reply == [("reasoning", "hm"), ("content", text)]
    else:
        assert exchange.form == form
    assert speaker.exchange(tools=[], form=form, effort="none").form == form
