"""The tokenizer and the chat template are the checkpoint's, in whichever files it keeps them."""

import codecs
import json

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rimuru.errors import StartupError
from rimuru.text.tokenizer import Tokenizer, read_template
from tests.support.scripted import BOS, EOS, TEMPLATE, save_tokenizer, user

HINDI = "कि"  # a letter and a vowel sign, which Qwen2's rule parts and later ones keep together
WORDS = r"[\p{L}\p{M}]+|\s+|."
PROMPT = "<s>[user]hi\n[assistant]"


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def merging_hindi():
    """The bytes, and a merge that joins the two characters of `HINDI`."""
    spelt = "".join(bytes_to_unicode()[byte] for byte in HINDI.encode())
    merges = [(spelt[2], spelt[3])]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return {piece: token for token, piece in enumerate(pieces)}, merges


@pytest.mark.parametrize("named", ["Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizer", None])
def test_the_class_that_a_config_names_changes_no_token(tmp_path, named):
    own = tokenizers.Tokenizer(models.BPE(*merging_hindi()))
    own.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    own.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "config.json", {"model_type": "qwen3_moe"})
    write(tmp_path, "tokenizer_config.json", {"tokenizer_class": named})
    text = f"{HINDI} 12 สวัสดี"
    assert len(own.encode(HINDI).ids) == 5
    assert Tokenizer(tmp_path).encode(text, True) == own.encode(text).ids


@pytest.mark.parametrize("named", ["Qwen2Tokenizer", "GPT2Tokenizer", None])
def test_a_vocabulary_and_its_merges_read_as_in_transformers(tmp_path, named):
    vocabulary, merges = merging_hindi()
    write(tmp_path, "vocab.json", vocabulary)
    write(tmp_path, "added_tokens.json", {"<|endoftext|>": 257, "<|im_end|>": 258, "<think>": 259})
    write(tmp_path, "special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}})
    write(tmp_path, "config.json", {"model_type": "qwen3_moe"})
    write(tmp_path, "tokenizer_config.json", config := {"tokenizer_class": named} if named else {})
    lines = "\n".join(["#version: 0.2", *map(" ".join, merges)])
    (tmp_path / "merges.txt").write_text(lines)
    text = f"{HINDI} a<think><|im_end|>"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    (tmp_path / "merges.txt").write_text(lines + "\n\n", "utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(text, True) == expected
    assert (tokenizer.pretrained.eos_token_id, 259 in tokenizer.vocabulary.special) == (258, False)
    if named != "GPT2Tokenizer":
        write(tmp_path, "tokenizer_config.json", config | {"pretokenize_regex": WORDS})
        assert len(Tokenizer(tmp_path).encode(HINDI, True)) == 5


def test_tokens_that_only_the_config_lists_are_added(tmp_path):
    listed = {str(EOS + 1): {"content": "<|audio|>", "special": True, "normalized": False}}
    config = {"added_tokens_decoder": listed, "extra_special_tokens": {"audio_token": "<|audio|>"}}
    write(save_tokenizer(tmp_path, "{{ audio_token }}"), "tokenizer_config.json", config)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(tokenizer.render(user("hi"), [], {}, "ask"), True) == [BOS, EOS + 1]


def test_a_leftover_list_of_added_tokens_changes_none_of_them(tmp_path):
    write(save_tokenizer(tmp_path, special=["<|turn|>"]), "added_tokens.json", {"<|turn|>": EOS + 1})
    assert EOS + 1 in Tokenizer(tmp_path).vocabulary.special


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_template_that_is_only_in_chat_template_json_is_used(tmp_path, mark):
    save_tokenizer(tmp_path, template=None)
    (tmp_path / "chat_template.json").write_bytes(mark + json.dumps({"chat_template": TEMPLATE}).encode())
    assert Tokenizer(tmp_path).render(user("hi"), [], {}, "ask") == PROMPT


@pytest.mark.parametrize(
    "content",
    [
        {"chat_template": TEMPLATE},
        {"eos_token": "</s>", "chat_template": [{"name": "default", "template": TEMPLATE}]},
        TEMPLATE,
    ],
    ids=["chat_template.json", "tokenizer_config.json", "a string"],
)
def test_a_template_that_is_given_as_json_is_unwrapped(tmp_path, content):
    (path := tmp_path / "given.json").write_text(json.dumps(content, indent=2), "utf-8-sig")
    for given in (str(path), json.dumps(content)):
        tokenizer = Tokenizer(save_tokenizer(tmp_path, template=None), read_template(given))
        assert tokenizer.render(user("hi"), [], {}, "ask") == PROMPT


@pytest.mark.parametrize(
    "text",
    [
        '{"template": "{{ messages }}"}',
        '{"chat_template": "{{ messages }}",}',
        '// ours\n{"chat_template": "{{ messages }}"}',
    ],
)
def test_json_that_holds_no_template_never_becomes_the_prompt(tmp_path, text):
    (path := tmp_path / "given.json").write_text(text)
    with pytest.raises(StartupError, match="a JSON file with a chat_template"):
        read_template(str(path))


def test_a_template_in_utf_16_is_read(tmp_path):
    (path := tmp_path / "given.jinja").write_text(TEMPLATE, "utf-16")
    assert read_template(str(path)) == {"default": TEMPLATE}


def test_a_template_in_another_encoding_is_refused_with_the_remedy(tmp_path):
    (path := tmp_path / "given.jinja").write_text(f"é{TEMPLATE}", "latin-1")
    with pytest.raises(StartupError, match="give a Jinja file in UTF-8"):
        read_template(str(path))
