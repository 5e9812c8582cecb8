import json

import pytest

from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.errors import StartupError
from rimuru.server.protocols.request import ServedModel
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support.scripted import LIMITS, save_tokenizer

OWN = {"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_new_tokens": 50}
READ = {"temperature": 0.6, "top_k": 20, "max_tokens": 50}


def defaults(folder, source="auto", **overrides):
    return read_sampling_defaults(folder, source, overrides).fields


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(OWN, indent=1), "utf-8-sig", newline="\r\n")
    return tmp_path


def test_they_come_from_the_source_and_then_the_overrides(folder):
    assert defaults(folder) == defaults(folder / "other", str(folder)) == READ
    assert defaults(folder / "other") == {}
    assert defaults(folder, "vllm", top_k=5) == {"top_k": 5}
    assert defaults(folder, top_k=5, temperature=None) == {"top_k": 5, "max_tokens": 50}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"source": "nowhere"}, "finds no nowhere/generation_config.json"),
        ({"beams": 2}, "cannot set 'beams'"),
        ({"top_k": "5"}, "--override-generation-config gives an unusable top_k"),
    ],
)
def test_an_unusable_one_stops_the_start(folder, given, cause):
    with pytest.raises(StartupError, match=cause):
        defaults(folder, **given)


def test_max_new_tokens_caps_every_reply_only_if_the_operator_sets_it(folder):
    tokenizer = Tokenizer(save_tokenizer(folder))

    def limits(*flags):
        read = read_sampling_defaults(folder, *flags)
        model = ServedModel(("m",), Prompter(tokenizer, LIMITS), tokenizer.vocabulary, read)
        return [model.params(asked).max_tokens for asked in (None, 7, 99)]

    assert limits() == limits("auto", {"top_k": 5}) == [50, 7, 99]
    assert limits(str(folder)) == limits("auto", {"max_new_tokens": 50}) == [50, 7, 50]


def test_a_tilde_in_the_folder_s_name_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    assert read_sampling_defaults(tmp_path / "model", "~").fields == {"top_k": 3}
