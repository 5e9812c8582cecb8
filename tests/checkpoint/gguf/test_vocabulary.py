"""The tokenizer, the template, the end tokens and the sampling defaults come from the file alone."""

import re

import pytest

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.errors import StartupError
from rimuru.text.tokenizer import Tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE, END_TOKEN
from tests.support.texts import MULTILINGUAL

PIECES = ["▁", "a", "b", "c", "bc", "ab", "▁a", "▁abc", "▁▁"]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES],
    "token_type": [2, 3, 3, *[6] * 256, *[1] * len(PIECES)],
    "scores": [0.0] * 259 + [-9.0, -9.0, -9.0, -9.0, -1.0, -2.0, -3.0, -4.0, -5.0],
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture
def opened(draft, tmp_path):
    def open_with(others=None, **changes):
        draft.metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()} | (others or {})
        return open_model(draft.write(tmp_path / "m.gguf"))

    return open_with


def pieces(tokenizer, text):
    return [tokenizer.vocabulary.backend.id_to_token(token) for token in tokenizer.encode(text, True)]


def test_it_is_the_checkpoints_tokenizer(tiny, opened):
    source = opened()
    ours, theirs = Tokenizer(source.tokenizer_folder()), Tokenizer(tiny()[0])
    for text in (*MULTILINGUAL, "<|im_start|>the<|im_end|> other<|endoftext|>"):
        assert ours.encode(text, True) == theirs.encode(text, True)
        assert ours.pretrained.decode(ours.encode(text, True)) == text
    assert (ours.template, ours.vocabulary.special) == (CHAT_TEMPLATE, theirs.vocabulary.special)
    assert source.end_tokens() == {END_TOKEN, ours.vocabulary.added_ids["<|endoftext|>"]}


def test_tokens_keep_their_ids_around_unused_ones(draft, opened):
    kinds = [*draft.metadata["tokenizer.ggml.token_type"][:297], 5, 4, 3]
    source = opened(token_type=kinds, bos_token_id=299, add_bos_token=True)
    tokenizer = Tokenizer(source.tokenizer_folder())
    assert tokenizer.encode("<|im_start|>", True) == [299, 298]
    assert [tokenizer.vocabulary.has_text(token) for token in (297, 298, 299)] == [False, True, False]


def test_a_message_that_spells_a_special_token_stays_text(draft, opened):
    tokens = [*draft.metadata["tokenizer.ggml.tokens"][:297], "/nothink", "<|im_start|>", "<|im_end|>"]
    tokenizer = Tokenizer(opened(tokens=tokens, pre="glm4").tokenizer_folder())
    assert tokenizer.encode("/nothink", False) == [297]
    assert 297 not in tokenizer.encode(tokenizer.escaper.escape("/nothink"), False)


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(opened):
    tokenizer = Tokenizer(opened(**SENTENCEPIECE).tokenizer_folder())
    assert pieces(tokenizer, "abc cab</s>é") == [
        "<s>",
        "▁abc",
        "▁",
        "c",
        "ab",
        "</s>",
        "▁",
        "<0xC3>",
        "<0xA9>",
    ]
    for text in MULTILINGUAL:
        assert tokenizer.vocabulary.decode(tokenizer.encode(text, True)) == text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"add_space_prefix": False}, ["<s>", "a", "</s>", "a"]),
        ({"metaspace.prepend_scheme": "first", "add_bos_token": False}, ["▁a", "</s>", "a"]),
    ],
)
def test_sentencepieces_settings(opened, settings, expected):
    assert pieces(Tokenizer(opened(**SENTENCEPIECE | settings).tokenizer_folder()), "a</s>a") == expected


def test_ollamas_gemma_joins_by_its_merges_and_adds_no_space(opened):
    ollamas = {"pre": "gemma4", "merges": ["a b", "b c"], "add_bos_token": False}
    tokenizer = Tokenizer(opened(**SENTENCEPIECE | ollamas).tokenizer_folder())
    assert pieces(tokenizer, "abc c") == ["ab", "c", "▁", "c"]


def test_an_end_token_that_is_typed_as_text_still_ends_a_reply(opened):
    more = {"tokens": "<eos>", "token_type": 1, "scores": 0.0}
    source = opened(**SENTENCEPIECE | {key: [*SENTENCEPIECE[key], last] for key, last in more.items()})
    tokenizer, end = Tokenizer(source.tokenizer_folder()), len(SENTENCEPIECE["tokens"])
    assert source.end_tokens() == {2, end}
    assert tokenizer.encode("<eos>", False) == [end]
    assert not tokenizer.vocabulary.has_text(end)


@pytest.mark.parametrize("name", ["padding", "unknown", "bos"])
def test_an_ordinary_token_stays_text_whatever_names_it(draft, opened, name):
    usual = Tokenizer(opened().tokenizer_folder()).encode("the other", False)
    letter = draft.metadata["tokenizer.ggml.tokens"].index("h")
    tokenizer = Tokenizer(opened(**{f"{name}_token_id": letter}).tokenizer_folder())
    assert tokenizer.encode("the other", False) == usual
    assert tokenizer.vocabulary.decode([letter]) == "h"


def test_sampling_defaults_and_a_template_for_tools(opened):
    given = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05}
    others = {f"general.sampling.{key}": value for key, value in given.items()}
    folder = opened(others | {"tokenizer.chat_template.tool_use": "{{ tools }}"}).tokenizer_folder()
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    assert read_sampling_defaults(folder).fields == defaults
    assert Tokenizer(folder).pretrained.chat_template == {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}


def test_a_file_that_is_replaced_gets_its_own_tokenizer(opened):
    before = opened().tokenizer_folder()
    assert opened().tokenizer_folder() == before
    assert Tokenizer(opened({"tokenizer.chat_template": "new"}).tokenizer_folder()).template == "new"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "kimi-k9"}, "pre in MODEL is 'kimi-k9', but must be a pre-tokenizer known here"),
        ({"pre": "default"}, "pre in MODEL is 'default'"),
        ({"model": "t5"}, "model in MODEL is 't5'"),
        ({"tokens": ["a"] * 300}, "no token comes twice"),
        ({"tokens": list(map(str, range(301))), "token_type": [1] * 301}, "from 1 to 300 tokens"),
        ({"token_type": [1, 1]}, "a list of 300, one for each token"),
        ({"merges": ["a q"]}, "pairs of tokens that each make a token"),
    ],
)
def test_nothing_is_guessed(opened, tmp_path, changes, message):
    with pytest.raises(StartupError, match=re.escape(message.replace("MODEL", str(tmp_path / "m.gguf")))):
        opened(**changes).tokenizer_folder()
