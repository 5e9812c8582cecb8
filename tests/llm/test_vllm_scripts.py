"""What a script that was written for vLLM does."""

import argparse
import io
import json
import os
import re
from functools import partial

import pytest
import torch
from huggingface_hub import constants
from tqdm import tqdm

import rimuru
from rimuru import LLM, RequestOutput, SamplingParams, TextPrompt, TokensPrompt
from rimuru.cli import serve
from rimuru.errors import RequestError, StartupError
from rimuru.llm.settings import read_arguments
from tests.support.scripted import BOS, ScriptedEngine, ScriptedSource, save_tokenizer, say, user
from tests.support.serving import ROOT

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
SHORT = "{% for message in messages %}{{ message.content }}{% endfor %}{{ opening }}"


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr("rimuru.llm.llm.open_model", ScriptedSource)
    monkeypatch.setattr("rimuru.llm.llm.open_engine", ScriptedEngine)
    return partial(LLM, model=str(save_tokenizer(tmp_path)))


def config(**arguments):
    return read_arguments("org/model", None, arguments)[0]


def test_the_manual_s_imports_work():
    (imports,) = re.findall(
        r"```python\n(from rimuru import LLM\n.*?)```", (ROOT / "docs/python.md").read_text(), re.S
    )
    exec(imports, {}, names := {})
    assert names == {name: getattr(rimuru, name) for name in rimuru.__all__}


def test_every_flag_of_serve_is_an_argument():
    serve.add_arguments(parser := argparse.ArgumentParser())
    flags = (action.option_strings for action in parser._actions if action.option_strings)
    names = {spellings[0][2:].replace("-", "_") for spellings in flags if re.match("--(?!no-)", spellings[0])}
    assert config(**dict.fromkeys(names - {"model", "revision", "hf_overrides", "config"})) == config()


def test_harmless_arguments_get_a_notice_and_values_are_vllm_s(caplog):
    harmless = {
        "trust_remote_code": True,
        "tokenizer": "org/model",
        "enable_lora": False,
        "nnodes": 1,
        "port": 1,
    }
    assert config(**harmless, dtype="half", max_model_len="32K") == config(
        dtype="float16", max_model_len=32768
    )
    assert re.findall(r"Ignoring (\w+): ", caplog.text) == list(harmless)
    assert config(dtype=torch.bfloat16, max_model_len=-1, enforce_eager=None) == config(dtype="bfloat16")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"enable_lora": True, "runner": "pooling"}, "enable_lora is refused, since.*; runner is refused"),
        ({"tokenizer": "org/other"}, "own tokenizer"),
        ({"max_model_length": 9}, "did you mean max_model_len"),
        ({"override_generation_config": "{}"}, "override_generation_config cannot take"),
        ({"default_chat_template_kwargs": {"messages": 1}}, "default_chat_template_kwargs is refused"),
    ],
)
def test_the_others_are_refused_with_a_reason(make, arguments, cause):
    with pytest.raises(StartupError, match=cause):
        make(**arguments)


def test_the_hub_s_settings_hold_while_the_model_loads(make, monkeypatch, tmp_path):
    def hub():
        return constants.HF_HUB_CACHE, os.environ.get("HF_HUB_CACHE"), os.environ.get("HF_TOKEN")

    before, seen = hub(), []
    monkeypatch.setattr(
        "rimuru.llm.llm.open_engine", lambda *args: seen.append(hub()) or ScriptedEngine(*args)
    )
    make(download_dir=tmp_path, hf_token="token")
    assert (seen, hub()) == ([(str(tmp_path), str(tmp_path), "token")], before)


def test_templates_and_defaults_are_set_as_for_the_server(make):
    llm = make(
        chat_template=SHORT,
        default_chat_template_kwargs={"opening": "!"},
        override_generation_config={"temperature": 0.5, "max_new_tokens": 3},
    )
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, max_tokens=3)
    (result,) = llm.chat(user("forever;"), SamplingParams(max_tokens=9))
    assert (result.prompt, result.outputs[0].text) == ("forever;!", "aaa")


def test_generate(make):
    llm, shown = make(), io.StringIO()
    ids = list(b"tell;")
    prompts = [TokensPrompt(prompt_token_ids=ids, prompt="label"), TextPrompt(prompt="tell;", cache_salt="s")]
    results = llm.generate(
        prompts,
        SamplingParams(max_tokens=None, best_of=1, bad_words=[], spaces_between_special_tokens=False),
        use_tqdm=partial(tqdm, file=shown),
        lora_request=None,
        priority=[2, -1],
        tokenization_kwargs={"add_special_tokens": False},
    )
    assert all(isinstance(each, RequestOutput) and each.outputs[0].finished() for each in results)
    told = [json.loads(each.outputs[0].text) for each in results]
    assert [(each["prompt"], each["cache_salt"], each["priority"]) for each in told] == [
        (ids, None, 2),
        (ids, "s", -1),
    ]
    assert results[0].prompt == "label" and "2/2" in shown.getvalue()


def test_sampling_params_take_what_http_takes(make):
    llm = make(max_model_len=64)

    def run(prompt, **fields):
        return llm.generate(prompt, SamplingParams(**fields))[0]

    assert run(say("abc"), stop="b", include_stop_str_in_output=True).outputs[0].text == "ab"
    assert run(say("a", BOS), skip_special_tokens=False).outputs[0].text == "a<s>"
    assert run(say("a", BOS)).outputs[0].text == "a"
    assert run("abcdef", truncate_prompt_tokens=2).prompt_token_ids == list(b"ef")
    assert len(run("a" * 99, truncate_prompt_tokens=-1, max_tokens=4).prompt_token_ids) == 60
    for fields in ({"best_of": 2}, {"bad_words": ["a"]}, {"truncate_prompt_tokens": 0}):
        with pytest.raises(RequestError, match=next(iter(fields))):
            SamplingParams(**fields)


def test_chat_takes_tools_and_template_options(make):
    llm, begun = make(), [*user("a"), {"role": "assistant", "content": "So"}]

    def prompt(messages, **options):
        return llm.chat(messages, None, False, **options)[0].prompt

    assert "weather" in prompt(user("a"), tools=[TOOL])
    assert prompt(user("a"), chat_template=SHORT) == "a"
    assert prompt(user("a"), add_generation_prompt=False) == "<s>[user]a\n"
    assert prompt(begun, add_generation_prompt=False, continue_final_message=True).endswith("[assistant]So")
    for options, cause in (
        ({"continue_final_message": True}, "assistant's message last"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"tools": [{"name": "flat"}]}, r"tools\[0\].function"),
        ({"chat_template": "{% for"}, "template"),
        ({"lora_request": object()}, "merged"),
        ({"tokenization_kwargs": {"padding": True}}, "tokenization_kwargs"),
    ):
        with pytest.raises(RequestError, match=cause):
            prompt(user("a"), **options)
