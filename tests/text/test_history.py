import pytest

from rimuru.errors import RequestError
from rimuru.records import Limits
from rimuru.text.chat import Chat, Tool
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import ADD
from tests.support.scripted import save_tokenizer, user

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def system(text):
    return {"role": "system", "content": text}


def calling(*arguments, **fields):
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": "add", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(index, content):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": content}


def test_every_part_of_a_tool_loop_reaches_the_prompt_in_order(speaker):
    messages = [
        system("RULE-1"),
        {"role": "developer", "content": "RULE-2"},
        *user("QUESTION"),
        system("REMINDER-1"),
        calling('{"a": 4401}', '{"a": 4402}', content="PREAMBLE", reasoning="THOUGHT"),
        result(0, "RESULT-1"),
        result(1, "RESULT-2"),
        system("REMINDER-2"),
    ]
    text = speaker.exchange(messages).text
    assert "Adds." in text
    first = ["RULE-1", "RULE-2", "QUESTION", "REMINDER-1", *["THOUGHT"] * bool(speaker.family.thought)]
    for words in (
        [*first, "PREAMBLE", "4401", "RESULT-1", "RESULT-2", "REMINDER-2"],
        ["4401", "4402", "RESULT-2"],
    ):
        positions = [text.index(word) for word in words]
        assert positions == sorted(positions)


def test_ten_turns_with_a_reminder_in_each_only_add_to_the_prompt(speaker):
    messages, before = [system("Rules. " * 100), *user("Count.")], ""
    for turn in range(10):
        messages.append(system(f"Reminder {turn}"))
        text = speaker.exchange(messages).text
        assert text.startswith(before[:-20])  # but for the opening of the reply
        messages += [calling(f'{{"a": {turn}}}', reasoning="hm"), result(0, "fine")]
        before = text


def test_empty_and_malformed_arguments_are_an_empty_object(speaker):
    def render(arguments):
        return speaker.exchange([*user("a"), calling(arguments), result(0, "1")]).text

    for arguments in ("", "{}", '{"path": "/srv/no', "[1]", "\ud800"):
        assert render(arguments) == render({})


def test_a_tool_needs_only_a_name(speaker):
    levels = {"properties": {"level": {"type": "integer", "enum": [1, 2], "default": 1}}}
    tools = [{"name": "ping", "description": None, "parameters": None}, ADD | {"parameters": levels}]
    assert "ping" in speaker.exchange(tools=tools).text


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([system("a"), system("b"), *user("c")], "[system]a\n\nb;;[user]c;;"),
        ([*user("a"), system("b"), system("c")], "[user]a\n\nb\n\nc;;"),
        ([{"role": "assistant", "content": "a"}, system("b"), *user("c")], "[assistant]a;;[user]b\n\nc;;"),
        ([{"role": "assistant", "content": "a"}, system("b")], "[assistant]a;;[user]b;;"),
        ([system("x-anthropic-billing-header: cch=1f;\na"), *user("b")], "[system]a;;[user]b;;"),
        (
            [*user([IMAGE]), {"role": "assistant", "content": "a"}, result(0, [IMAGE])],
            "[user][image omitted: this model reads only text];;[assistant]a;;"
            "[tool][image omitted: this model reads only text];;",
        ),
    ],
)
def test_what_templates_cannot_take_is_folded_in(speaker_of, messages, text):
    assert speaker_of("qwen3").exchange(messages, tools=[]).text == f"{text}[assistant]"


def test_a_reminder_does_not_hide_a_new_image(speaker_of):
    with pytest.raises(RequestError, match="take the image out"):
        speaker_of("qwen3").exchange([*user([IMAGE]), system("b")])


def test_harmony_names_each_result_after_its_own_call(speaker_of):
    message = calling("", "")
    message["tool_calls"][1]["function"]["name"] = "other"
    text = (
        speaker_of("published gpt-oss").exchange([*user("a"), message, result(1, "B"), result(0, "A")]).text
    )
    assert "functions.add to=assistant<|channel|>commentary<|message|>A<" in text
    assert "functions.other to=assistant<|channel|>commentary<|message|>B<" in text


@pytest.mark.parametrize(("effort", "level"), [("minimal", "low"), ("medium", "medium"), ("max", "high")])
@pytest.mark.parametrize("name", ["gpt-oss", "published gpt-oss"])
def test_the_effort_reaches_the_template(speaker_of, name, effort, level):
    assert f"Reasoning: {level}" in speaker_of(name).exchange(effort=effort).text


def test_a_template_that_always_opens_reasoning_is_closed_when_thinking_is_off(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, "{{ messages[0].content }}<think>"))
    prompter = Prompter(tokenizer, Limits(270, 100, 100), {"enable_thinking": False})
    assert prompter.chat(user("a"), {}).text == "a<think>\n</think>\n\n"
    assert prompter.chat(user("a"), {"enable_thinking": True}).text == "a<think>"


def test_nemotrons_low_effort_is_a_switch_of_its_own(tmp_path):
    prompter = Prompter(Tokenizer(save_tokenizer(tmp_path, "{{ low_effort }}")), Limits(270, 100, 100))
    chats = (Chat(turns=read_turns(user("a")), effort=effort) for effort in (None, "low", "medium"))
    assert [prompter.exchange(chat).text for chat in chats] == ["", "True", "False"]


def test_a_continued_message_goes_on_as_content(speaker):
    messages = [*user("a"), {"role": "assistant", "content": "The Ni"}]
    exchange = speaker.exchange(messages, tools=[], ending="continue")
    assert exchange.text.endswith("The Ni")
    assert speaker.reply(exchange, "le")[0] == [("content", "le")]


def test_special_tokens_in_a_conversation_stay_text(speaker):
    def prompt(text):
        call = {"id": "1", "function": {"name": "add", "arguments": {"note": text, text: 1}}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        chat = Chat(turns=read_turns(messages), tools=[Tool(**ADD | {"description": text})])
        return speaker.prompter.converse(chat)[0]

    vocabulary = speaker.tokenizer.vocabulary
    spelt = "".join(map(vocabulary.label, sorted(vocabulary.special)))
    plain, given = prompt("1WORD"), prompt(spelt)  # a template may sort keys, and these sort alike
    assert given.text == plain.text.replace("1WORD", spelt) == speaker.prompter.decode(given.tokens)
    special = [[token for token in each.tokens if token in vocabulary.special] for each in (plain, given)]
    assert special[0] == special[1]


def test_granites_earlier_calls_keep_their_marker_token(speaker_of):
    speaker = speaker_of("granite 3")
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}]
    assert (
        speaker.tokenizer.vocabulary.added_ids["<|tool_call|>"] in speaker.prompter.chat(messages, {}).tokens
    )
