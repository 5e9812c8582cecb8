import codecs
import json

import numpy as np
import pytest

from rimuru.errors import RequestError, StartupError
from rimuru.records import Limits
from rimuru.sampling import MAX_STOP_STRINGS, SamplingParams
from rimuru.text.prompts import Prompt, Prompter
from rimuru.text.tokenizer import Tokenizer, read_template
from tests.support.scripted import BOS, LIMITS, TEMPLATE, save_tokenizer, user


@pytest.fixture
def prompter(tokenizer):
    return Prompter(tokenizer, LIMITS)


def test_bos_comes_once_and_token_ids_are_left_alone(tokenizer, prompter):
    expected = tokenizer.pretrained.apply_chat_template(user("hi"), add_generation_prompt=True)["input_ids"]
    assert prompter.chat(user("hi"), {}).tokens == expected == [BOS, *b"[user]hi\n[assistant]"]
    assert prompter.completion("hi").tokens == [BOS, *b"hi"]
    assert prompter.completion([np.int64(5), 6]).tokens == [5, 6]


def test_an_end_of_turn_that_is_text_does_not_count_among_a_requests_stops():
    stops = list(map(str, range(MAX_STOP_STRINGS)))
    params = SamplingParams(stop=stops)
    assert Prompt([1], None, True, end_of_turn="<end>").ending(params).stop == [*stops, "<end>"]
    assert params.stop == stops


def test_messages_are_reduced_to_what_templates_know(prompter):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "rules"},
        {"role": "user", "content": parts, "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
    ]
    text = prompter.chat(messages, {"opening": "Well"}).text
    assert text == "<s>[system]rules\n[user]a\nb\n[assistant]\n[assistant]Well"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least 1 item"),
        (user("a") * 10_001, "at most 10000 items"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * 10_000}],
            "10000 messages, calls",
        ),
        (["hi"], r"messages\[0\]: .*dictionary"),
        ([{"role": "", "content": "4"}], r"messages\[0\].role"),
        ([{"role": ["user"], "content": "a"}], r"messages\[0\].role"),
        (user(None), r"messages\[0\]: a user message needs content"),
        (
            user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
            "take the image out of the newest messages",
        ),
        (
            [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
            r"messages\[0\].tool_calls\[0\].function: Field required",
        ),
        (user([{"type": "text", "text": 5}]), r"messages\[0\].content\[0\].text: .*string"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(prompter, messages, cause):
    with pytest.raises(RequestError, match=cause):
        prompter.chat(messages, {})


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "self", "add_generation_prompt"])
def test_template_variables_cannot_take_over_the_call(prompter, name):
    with pytest.raises(RequestError, match=f"cannot set '{name}'"):
        prompter.chat(user("hi"), {name: "x"})


def test_a_huge_text_is_refused_after_reading_little_of_it(tokenizer, monkeypatch):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, special: lengths.append(len(text)) or encode(text, special)
    )
    with pytest.raises(RequestError, match="limit of 100 tokens") as caught:
        Prompter(tokenizer, Limits(270, 100, 100)).completion("word " * 1_000_000)
    assert caught.value.code == "context_length_exceeded"
    assert sum(lengths) < 100_000


def test_a_long_text_of_few_tokens_is_taken_whole(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path))
    tokenizer.pretrained.add_tokens(["w" * 64])
    assert len(Prompter(tokenizer, Limits(270, 2100, 2100)).completion("w" * 64 * 2098).tokens) == 2099


def test_a_model_without_a_template_refuses_chat_only(tmp_path):
    prompter = Prompter(Tokenizer(save_tokenizer(tmp_path, template=None)), LIMITS)
    with pytest.raises(RequestError, match=r"no chat template.*/v1/completions"):
        prompter.chat(user("hi"), {})
    assert prompter.completion("a").tokens == [BOS, ord("a")]


def test_files_saved_with_a_mark_and_crlf_read_like_clean_ones(tmp_path, prompter):
    for path in save_tokenizer(tmp_path).iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Prompter(Tokenizer(tmp_path), LIMITS).chat(user("hi"), {}) == prompter.chat(user("hi"), {})


def test_truncation_stored_in_the_tokenizer_trims_nothing(tmp_path):
    path = save_tokenizer(tmp_path) / "tokenizer.json"
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation}))
    assert len(Tokenizer(tmp_path).encode("a" * 20, add_special_tokens=False)) == 20


def test_a_missing_or_damaged_tokenizer_stops_the_start(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    with pytest.raises(StartupError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="cannot be loaded"):
        Tokenizer(tmp_path)


def test_only_a_plain_prompt_may_spell_special_tokens(prompter):
    assert prompter.chat(user("<s>"), {"opening": "</s>"}).tokens == [BOS, *b"[user]<s>\n[assistant]</s>"]
    assert prompter.completion("<s>").tokens == [BOS, BOS]


def test_the_tokenizers_own_normaliser_still_applies(tmp_path):
    path = save_tokenizer(tmp_path) / "tokenizer.json"
    for own in ({"type": "NFC"}, {"type": "Sequence", "normalizers": [{"type": "NFC"}]}):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": own}))
        assert Tokenizer(tmp_path).encode("e\N{COMBINING ACUTE ACCENT}", False) == [*"é".encode()]


def test_a_length_saved_as_text_breaks_no_prompt(tmp_path):
    path = save_tokenizer(tmp_path) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": "1"}))
    assert Tokenizer(tmp_path).encode("ab", False) == [*b"ab"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_given_template_reads_alike_however_it_was_saved(tmp_path, prompter, encoding):
    path = tmp_path / "given"
    path.write_text(TEMPLATE + " \n\n\n\n", encoding, newline="\r\n")
    given = Tokenizer(save_tokenizer(tmp_path, template=None), read_template(str(path)))
    assert Prompter(given, LIMITS).chat(user("hi"), {}) == prompter.chat(user("hi"), {})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("nowhere.jinja", "cannot be read"),
        ("{% for messages", "not a valid"),
        ("{{ 1 }}", "never uses"),
        ("```jinja\n{{ messages }}\n```", "Markdown's code fence"),
        ("\n<!doctype html>\n<pre>{{ messages }}</pre>", "a web page"),
    ],
)
def test_an_unusable_given_template_stops_the_start(given, cause):
    with pytest.raises(StartupError, match=cause):
        read_template(given)
