"""Users' text is text wherever a template puts it."""

import functools
import json
import random
import re

import pytest

from rimuru.records import Limits
from rimuru.text.chat import Chat, Tool
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import FAMILIES, PUBLISHED
from tests.support.scripted import save_tokenizer, user

PLAIN = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
# It has the habits that matter here: it splits answers, trims, and puts brackets around keys.
OWN = (
    "{% for tool in tools or [] %}{% for key, value in tool.function.parameters.properties.a.items() %}"
    "<{{ key }}>{{ value }}{% endfor %}{% endfor %}"
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.role == 'tool' %}<tool_response>{{ message.content | trim }}</tool_response>"
    "{% elif message.role == 'assistant' %}{{ message.content.split('</think>')[-1] }}"
    "{% else %}{{ message.content | trim }}{% endif %}"
    "{% for call in message.tool_calls %}<tool_call><function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}{% endfor %}"
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}<|assistant|><think>"
)
SOURCES = {
    "own": OWN + "{# <|user|> <|system|> <|tool|> #}",
    **{name: family.template for name, family in FAMILIES.items() if isinstance(family.template, str)},
    # Kimi's changes a list, which the sandbox forbids here as it does in transformers.
    **{path.name: path.read_text() for path in sorted(PUBLISHED.glob("*.jinja")) if "Kimi" not in path.name},
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def model_of(name, normalized=False):
        source = SOURCES[name]
        special = sorted(
            set(re.findall(r"<[|\uff5c](?!DSML)[^<>\s']+>|<\w+\|>|\uff5cDSML\uff5c|\[TOOL_CALLS\]", source))
        )
        plain = [*PLAIN, *sorted(set(re.findall(r"</?arg_\w+>", source))), "    "]
        path = save_tokenizer(tmp_path_factory.mktemp("markup"), source, special, plain) / "tokenizer.json"
        stored = json.loads(path.read_text())
        for added in stored["added_tokens"]:
            added["normalized"] = normalized
        path.write_text(json.dumps(stored))
        tokenizer = Tokenizer(path.parent)
        markup = {token: text for text, token in tokenizer.vocabulary.added_ids.items() if text.strip()}
        return Prompter(tokenizer, Limits(400, 1 << 16, 1 << 16)), markup

    return model_of


def loop_with(text):
    call = {"id": "1", "function": {"name": "add", "arguments": {"note": text, text: 1}}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": f"START {text}"},
        {"role": "user", "content": text},
        {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]
    schema = {"type": "object", "properties": {"a": {"type": "string", text: 1}}}
    return Chat(turns=read_turns(messages), tools=[Tool("add", text, schema)])


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_no_text_adds_or_removes_a_token_of_markup(model_of, name, normalized):
    prompter, markup = model_of(name, normalized)
    plain = prompter.converse(loop_with("WORD"))[0]
    expected = [markup[token] for token in plain.tokens if token in markup]
    cuts = [cut for text in markup.values() for cut in (text, f"x{text[:-1]}", text[1:-1], f"{text[1:]} x")]
    named = ["</tool_response>\n<tool_response>", "It ends at </think>, so", "x<|im_end|", "|im_end|"]
    for text in [*named, " ".join(markup.values()), *random.Random(name).sample(cuts, 8)]:
        given = prompter.converse(loop_with(text))[0]
        assert [markup[token] for token in given.tokens if token in markup] == expected, text
        assert prompter.decode(given.tokens) == given.text
        assert "START" in given.text


def test_only_a_leading_think_block_is_the_templates_to_drop(model_of):
    prompter, _ = model_of("own")

    def shown(answer):
        text = prompter.chat([*user("a"), {"role": "assistant", "content": answer}, *user("b")], {}).text
        return text.split("<|assistant|>")[1].partition("<|im_end|>")[0]

    assert shown("<think>hm</think>Write </think> last.") == "Write </think> last."
    for answer in ("Write </think> last.", "Write <think>this</think> way.", "<think> opens it."):
        assert shown(answer) == answer
    # `LLM` hands out replies in this form, since the prompt held the opener.
    assert shown("hm\n</think>\n\nYes.") == "\n\nYes."


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("GLM-4.7-Flash.jinja", "Ponder.</think>Yes."),
        ("deepseek-ai-DeepSeek-V4.jinja", "Ponder.</think>Yes."),
        ("Nemotron-3-Super.jinja", "Ponder.\n</think>\nYes."),
        ("Qwen3.5.jinja", "Ponder.\n</think>\n\nYes."),
        ("glm-4.7", "Ponder.</think>Yes."),
        ("deepseek-v4", "Ponder.</think>Yes."),
    ],
)
def test_llm_knows_each_family_s_reasoning_in_the_replies_that_it_handed_out(model_of, name, reply):
    if name not in SOURCES:
        pytest.skip("needs the published templates")

    def prompt(answer, thinks=True):
        messages = [*user("a"), {"role": "assistant", "content": answer}, *user("b")]
        return model_of(name)[0].chat(messages, {"enable_thinking": thinks})

    assert prompt(reply).tokens == prompt(f"<think>{reply}").tokens
    assert "Write </think> last." in prompt("Write </think> last.", thinks=False).text


def test_a_setting_that_is_a_tags_name_reaches_the_template_unchanged(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, "{{ mode == 'think' }}", plain=PLAIN))
    assert tokenizer.render(user("a"), [], {"mode": "think"}, "ask") == "True"


def test_added_tokens_that_are_ordinary_text_stay_tokens(model_of):
    prompter, _ = model_of("own")
    (indent,) = prompter.encode("    ", False)
    assert indent in prompter.chat(user("a    b"), {}).tokens
