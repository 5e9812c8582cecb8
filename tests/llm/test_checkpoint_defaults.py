"""`LLM` takes from a checkpoint what the server does."""

import json

import pytest

from rimuru import LLM, SamplingParams
from tests.support.scripted import EOS, ScriptedEngine, ScriptedSource, save_tokenizer, say, user

TUNED = "{% for message in messages %}{{ message.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture
def llm(tmp_path, monkeypatch):
    monkeypatch.setattr("rimuru.llm.llm.open_model", ScriptedSource)
    monkeypatch.setattr("rimuru.llm.llm.open_engine", ScriptedEngine)
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    with LLM(save_tokenizer(tmp_path, TUNED, special=["<|im_end|>"])) as llm:
        yield llm


def test_without_parameters_the_checkpoints_sampling_applies(llm, monkeypatch):
    given, add = [], ScriptedEngine.add
    monkeypatch.setattr(
        ScriptedEngine, "add", lambda *arguments: given.append(arguments[3]) or add(*arguments)
    )

    def sampling(ask, *arguments):
        ask(*arguments)
        return given[-1].temperature, given[-1].top_k, given[-1].top_p

    assert sampling(llm.generate, say("a")) == sampling(llm.chat, user(say("a"))) == (0.6, 20, 0.95)
    assert sampling(llm.generate, say("a"), SamplingParams()) == (1, 0, 1)
    changed = llm.get_default_sampling_params()
    changed.top_k = 5
    assert sampling(llm.generate, say("a"), changed) == (0.6, 5, 0.95)
    assert sampling(llm.generate, say("a")) == (0.6, 20, 0.95)


def test_a_chat_stops_at_the_templates_end_of_turn(llm):
    order = say("a", EOS + 1, "b")
    (output,) = llm.chat(user(order))[0].outputs
    assert (output.text, output.finish_reason, output.stop_reason) == ("a", "stop", None)
    assert llm.generate(order)[0].outputs[0].text == "ab"


def test_it_stops_there_too_where_that_is_spelt_in_ordinary_tokens(llm, tmp_path):
    with LLM(save_tokenizer(tmp_path, TUNED)) as spelt:
        (output,) = spelt.chat(user(say("a<|im_end|>b")))[0].outputs
    assert (output.text, output.finish_reason, output.stop_reason) == ("a", "stop", None)


def test_half_an_emoji_reads_as_the_replacement_character(llm):
    for ask in (llm.generate, lambda text: llm.chat(user(text))):
        (broken,), (whole,) = ask("\ud83d say 97;"), ask("\ufffd say 97;")
        assert (broken.prompt, broken.prompt_token_ids) == (whole.prompt, whole.prompt_token_ids)
