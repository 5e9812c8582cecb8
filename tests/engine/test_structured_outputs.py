"""Reasoning, budgets, masks and grammars' processes on a real engine whose model has wishes."""

import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from llguidance import LLMatcher

from rimuru import LLM, SamplingParams, StructuredOutputsParams
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.sample import grammars
from rimuru.errors import RequestError, RimuruError
from rimuru.records import Refused
from rimuru.text.chat import Chat, Tool, ToolChoice
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.engine.test_sampling_fields import serve
from tests.support.families import FAMILIES
from tests.support.scripted import EOS, user
from tests.support.speaking import chat_with, object_of, save_speaker

FLAG = object_of(["p"], p={"const": True})
# A puppet's wishes go by steps, so it cannot have drafts.
CONFIG = EngineConfig(
    dtype="float32", pool_memory=32 << 20, cpu_threads=0, kv_offloading_size=0, speculation=False
)


class Puppet:
    def __init__(self, engine, folder):
        self.engine, self.folder, self.tokenizer = engine, folder, Tokenizer(folder)
        self.prompter = Prompter(self.tokenizer, engine.limits)

    def ids(self, text):
        return self.tokenizer.vocabulary.backend.encode(text, add_special_tokens=False).ids

    def reply(self, chat, wishes, max_tokens=150, **fields):
        """The model would like to write `wishes` and end. Failing that, it likes line ends least."""
        prompt, exchange = self.prompter.converse(chat)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, **fields)
        model, script = self.engine._runner._model, iter(wishes)

        def logits(states, out):
            out.zero_()[:, [*b"\t\n\r "]] = -5
            out[:, next(script, EOS)] = 9
            return out

        with mock.patch.object(model, "logits", logits):
            params = dataclasses.replace(params, structured_outputs=exchange.form)
            (events,) = serve(self.engine, [prompt.tokens[-200:]], params)
        assert not isinstance(events[-1], Refused), events[-1]
        return [event.token for event in events]

    def text(self, tokens):
        return self.tokenizer.vocabulary.backend.decode(tokens, skip_special_tokens=False)


@pytest.fixture(scope="module")
def puppet_of(tmp_path_factory):
    made = {}

    def puppet_of(name):
        if name not in made:
            folder = save_speaker(
                name.removesuffix(" spelt"), tmp_path_factory.mktemp("model"), num_hidden_layers=1
            )
            if name.endswith(" spelt"):  # its tags are no tokens, and one token runs on after a closer
                FAMILIES["qwen3.5"]._replace(plain=()).save(folder, [">\n"])
            made[name] = Puppet(Engine(Checkpoint(str(folder)), CONFIG), folder)
        return made[name]

    yield puppet_of
    for puppet in made.values():
        puppet.engine.close()


@pytest.fixture
def llm(puppet_of):
    puppet = puppet_of("qwen3.5")
    with mock.patch("rimuru.llm.llm.open_engine", return_value=puppet.engine):
        return LLM(puppet.folder)


def asking(**fields):
    return Chat(turns=read_turns(user("hi")), **fields)


def shaped(**form):
    return SamplingParams(seed=0, max_tokens=60, structured_outputs=StructuredOutputsParams(**form))


def complete(llm, params):
    return llm.generate("the", params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7", "gpt-oss"])
@pytest.mark.parametrize("slip", ["end", "call", "spelt closer"])
def test_however_a_model_leaves_its_reasoning_the_forced_call_follows(puppet_of, name, slip):
    puppet, closer = puppet_of(name), "<|end|>" if name == "gpt-oss" else "</think>"
    call = puppet.ids(FAMILIES[name].calls.partition("<|call|>")[0][:60])
    wishes = {"end": [], "call": call, "spelt closer": [*closer.encode(), *b"Done."]}[slip]
    *tokens, last = puppet.reply(chat_with(FLAG, strict=True), [*b"hm", *wishes], 200)
    assert tokens[: len(wishes) + 3] == [*b"hm", *wishes, *puppet.ids(closer)] and last == EOS
    assert re.search(r"\bf\b.*\bp\b.*true", puppet.text(tokens[len(wishes) + 3 :]), re.DOTALL)


def test_a_closer_that_is_no_token_starts_the_grammar_however_it_is_cut(puppet_of):
    puppet, chat = puppet_of("qwen3.5 spelt"), asking(form=StructuredOutputsParams(choice=["yes"]))
    assert puppet.text(puppet.reply(chat, [*b"hm</think", 270, *b"No."])) == "hm</think>\nyes</s>"
    assert EOS not in puppet.reply(chat, b"hm", max_tokens=8)


@pytest.mark.parametrize(
    ("name", "opening", "closer"),
    [
        ("qwen3", "<think>", "</think>"),
        ("glm-4.5", "\n<think>", "</think>"),
        ("qwen3.5", "", "</think>"),
        ("qwen3.5 spelt", "", "</think>"),
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|end|>"),
    ],
)
@pytest.mark.parametrize("budget", [1, 5])
def test_reasoning_is_closed_at_its_budget(puppet_of, name, opening, closer, budget):
    puppet = puppet_of(name)
    tokens = puppet.reply(asking(), [*puppet.ids(opening), *b"a" * 30], thinking_token_budget=budget)
    assert re.fullmatch(f"{re.escape(opening)}a{{{budget}}}{re.escape(closer)}a+</s>", puppet.text(tokens))


def test_gemmas_channel_is_closed_at_its_budget(puppet_of):
    puppet, opening = puppet_of("gemma 4"), "<|channel>thought\n"  # the label's eight tokens count
    tokens = puppet.reply(asking(effort="high"), [*puppet.ids(opening), *b"a" * 9], thinking_token_budget=11)
    assert re.fullmatch(f"{re.escape(opening)}aaa{re.escape('<channel|>')}a+</s>", puppet.text(tokens))


def test_a_budget_leaves_alone_what_is_not_reasoning(puppet_of):
    for name, text, effort in [
        ("qwen3.5", "hm</think>It writes <think> and goes on.", None),
        ("qwen3.5", "No thought at all.", "none"),
        ("qwen3", "It writes <think> and goes on.", None),
    ]:
        puppet = puppet_of(name)
        chat = Chat(turns=read_turns(user("What is <think>?")), effort=effort)
        assert puppet.text(puppet.reply(chat, puppet.ids(text), thinking_token_budget=3)) == f"{text}</s>"


def test_harmony_begins_no_second_reasoning_once_the_budget_is_spent(puppet_of):
    puppet, thought = puppet_of("gpt-oss"), "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    assert (
        puppet.text(puppet.reply(asking(), puppet.ids(thought * 2), thinking_token_budget=2)).count(
            "analysis"
        )
        == 1
    )


def test_in_llm_a_budget_closes_reasoning_too(llm):
    params = SamplingParams(max_tokens=6, logit_bias={ord("a"): 100}, thinking_token_budget=3)
    assert llm.chat(user("hi"), params, use_tqdm=False)[0].outputs[0].text == "aaa</think>aa"


def test_in_llm_a_bound_chat_reply_is_the_answer_unless_it_awaits_the_end_of_reasoning(llm):
    closer = llm.get_tokenizer().convert_tokens_to_ids("</think>")
    waiting = dataclasses.replace(shaped(choice=["yes"], after_tokens=[closer]), logit_bias={closer: 100})
    bound, free = llm.chat([user("hi")] * 2, [shaped(choice=["yes"]), waiting], use_tqdm=False)
    assert bound.prompt.endswith("</think>\n\n") and bound.outputs[0].text == "yes"
    assert free.prompt.endswith("<think>\n") and free.outputs[0].text == "</think>yes"


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_a_tool_that_is_shown_but_excluded_is_not_called(puppet_of, name):
    puppet, tools = puppet_of(name), [Tool("add", None, None), Tool("other", None, None)]
    chat = asking(tools=tools, choice=ToolChoice("auto", ["other"]), effort="none")
    assert "add" not in puppet.text(puppet.reply(chat, puppet.ids(FAMILIES[name].calls[:60])))


def test_harmony_addresses_no_tool_under_the_choice_none(puppet_of):
    puppet, family = puppet_of("gpt-oss"), FAMILIES["gpt-oss"]
    chat = asking(tools=[Tool("add", None, None)], choice=ToolChoice("none"))
    text = puppet.text(puppet.reply(chat, puppet.ids(family.thought + family.calls[:40])))
    assert text.startswith(family.thought + family.answer)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_the_most_tools_that_a_request_may_have_can_be_required(puppet_of, name):
    def parameters(index):
        described = {"type": "integer", "maximum": index, "description": "A number. " * 60}
        return object_of(["p"], p={"const": True}, q=described)

    puppet, tools = puppet_of(name), [Tool(f"tool_{index}", None, parameters(index)) for index in range(1024)]
    exchange = puppet.prompter.exchange(
        asking(tools=tools, choice=ToolChoice("required", parallel=False), effort="none")
    )
    params = SamplingParams(max_tokens=120, structured_outputs=exchange.form, logit_bias={ord("q"): -100})
    (events,) = serve(puppet.engine, [[1]], params)
    assert events[-1].finish_reason == "stop" and "tool_" in puppet.text([event.token for event in events])


def test_a_stop_token_ends_a_bound_reply_only_where_it_is_complete(llm):
    stop = llm.get_tokenizer().convert_tokens_to_ids("</tool_call>")
    params = dataclasses.replace(shaped(regex="xyz+"), stop_token_ids=[stop], logit_bias={stop: 100})
    assert complete(llm, params).token_ids == [*b"xyz", stop]


def test_allowed_tokens_narrow_a_grammar_or_fail_by_name(llm):
    def reply(regex):
        return complete(llm, dataclasses.replace(shaped(regex=regex), allowed_token_ids=[*b"c7"]))

    assert (reply("[a-z]{3}").text, reply("[a-z]{3}").finish_reason) == ("ccc", "stop")
    assert "allowed_token_ids" in reply("cd").stop_reason


def test_in_llm_a_strict_reply_that_is_not_valid_ends_in_an_error(llm):
    assert json.loads(complete(llm, dataclasses.replace(shaped(json=FLAG), max_tokens=300)).text) == {
        "p": True
    }
    output = complete(llm, dataclasses.replace(shaped(json=FLAG), stop="p"))
    assert output.finish_reason == "error" and "strict schema" in output.stop_reason


@pytest.mark.parametrize(
    ("grammar", "fits"),
    [
        ('root ::= word "s"  # plural\r\nword ::= [a-c]{1, 3}\r\n', r"[a-c]{1,3}s"),
        ('\ufeffroot ::= (\n  "\\"/\\x41\\n" |\n "é"\n) [^\\x00-\\x60\\]c-\\U0010ffff] ""', '("/A\n|é)[ab]'),
        ('root ::= "(" in-ner ")"\nin-ner ::= | root', r"\(+\)+"),
        ('root ::= "a" start? .\nstart ::= [+\\-]', r"(?s)a[+-]?."),
    ],
)
def test_a_grammar_in_gbnf_is_enforced(llm, grammar, fits):
    for output in llm.generate("the", dataclasses.replace(shaped(grammar=grammar), n=4), use_tqdm=False)[
        0
    ].outputs:
        assert output.finish_reason == "stop" and re.fullmatch(fits, output.text), output.text


@pytest.mark.parametrize(("grammar", "cause"), [("root ::= other", "other"), ("root ::= 'a'", "'a'")])
def test_a_slip_in_gbnf_is_named(llm, grammar, cause):
    with pytest.raises(RequestError, match=f"cannot take .?{cause}"):
        complete(llm, shaped(grammar=grammar))


@contextmanager
def trials_killed(count):
    start, left = subprocess.Popen, [count]

    def popen(command, *arguments, **options):
        process = start(command, *arguments, **options)
        if "grammar_trial" in command[-1] and left[0]:
            left[0] -= 1
            process.kill()
        return process

    with mock.patch("subprocess.Popen", popen):
        yield
    assert left == [0]


def test_a_trial_that_is_killed_is_no_verdict_on_its_grammar(llm):
    with trials_killed(1):
        assert complete(llm, shaped(choice=["once"])).text == "once"
    with trials_killed(2), pytest.raises(RequestError, match="status -9, so try again"):
        complete(llm, shaped(choice=["twice"]))
    assert complete(llm, shaped(choice=["twice"])).text == "twice"


def test_only_requests_with_one_salt_share_a_compiled_grammar(llm):
    """The server gives each API key its own salts."""
    counts = []
    with mock.patch.object(grammars, "_compile", wraps=grammars._compile) as compiler:
        for salt in ("alice", "bob", None, "alice"):
            complete(llm, dataclasses.replace(shaped(choice=["4711"]), cache_salt=salt))
            counts.append(compiler.call_count)
    assert counts == [1, 2, 3, 3]


def test_a_count_of_optional_properties_is_held_or_passed_over_with_a_notice(llm, caplog):
    closed = object_of(a={"const": 1}, b={"const": 2}, c={"const": 3})
    brief = {ord("}"): 100} | dict.fromkeys(b" \n\r\t", -100)

    def reply(schema, strict=False):
        params = shaped(json=schema, strict=strict)
        return json.loads(complete(llm, dataclasses.replace(params, logit_bias=brief)).text)

    assert len(reply(closed | {"minProperties": 1})) == 1 and "passed over" not in caplog.text
    assert reply(closed | {"minProperties": 2}) == {} and "passed over: minProperties: 2" in caplog.text
    reply({"allOf": [{"type": "object", "properties": closed["properties"]}, {"maxProperties": 2}]})
    assert "passed over: min/maxProperties" in caplog.text
    with pytest.raises(RequestError, match="min/maxProperties"):
        reply(closed | {"minProperties": 2}, strict=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_that_it_can_compile_no_grammar(llm):
    complete(llm, shaped(choice=["parent"]))
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        try:
            complete(llm, shaped(choice=["child"]))
        except RimuruError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


class SlowMatcher:
    """Its masks seem to take 10 ms, by a clock that counts nothing else, and note where they were made."""

    clock, threads = threading.local(), []

    def __init__(self, *arguments, inner=None, **options):
        self._inner = inner or LLMatcher(*arguments, **options)

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def deep_copy(self):
        return SlowMatcher(inner=self._inner.deep_copy())

    def consume_token(self, token):
        self.clock.now = self.time() + 0.01
        self.threads.append(threading.current_thread())
        return self._inner.consume_token(token)

    @classmethod
    def time(cls):
        return getattr(cls.clock, "now", 0.0)


def test_the_masks_of_many_slow_choices_are_made_off_the_step_loop(puppet_of, monkeypatch):
    engine, count = puppet_of("qwen3.5").engine, 32
    monkeypatch.setattr(grammars, "LLMatcher", SlowMatcher)
    monkeypatch.setattr(grammars, "time", mock.Mock(thread_time=SlowMatcher.time))
    monkeypatch.setattr("rimuru.kernels.streams.Marker.seconds_since", lambda *markers: 0.005)
    params = [dataclasses.replace(shaped(grammar="start: /[a-z]{20}/"), seed=seed) for seed in range(count)]
    *replies, beside = serve(
        engine, [[1]] * (count + 1), [*params, SamplingParams(max_tokens=200, ignore_eos=True)]
    )
    assert [len(events) for events in replies] == [21] * count and len(beside) == 200
    assert all(bytes(event.token for event in events[:-1]).islower() for events in replies)
    # Only a choice's first mask is, since nothing is known of its cost till then.
    assert SlowMatcher.threads.count(threading.current_thread()) <= 2 * count
    (alone,) = serve(engine, [[1]], params[0])
    assert [event.token for event in alone] == [event.token for event in replies[0]]


def test_rounding_in_the_logits_seldom_changes_a_seeded_reply(puppet_of):
    engine, generator = puppet_of("qwen3.5").engine, torch.Generator().manual_seed(0)
    exact = torch.randn(300, generator=generator)
    rounded = exact + (torch.rand(300, generator=generator) - 0.5) * 0.04

    def drawn(logits):
        with mock.patch.object(engine._runner._model, "logits", lambda states, out: out.copy_(logits)):
            params = [SamplingParams(seed=seed, max_tokens=20, ignore_eos=True) for seed in range(10)]
            return [event.token for events in serve(engine, [[1]] * 10, params) for event in events]

    assert sum(one != other for one, other in zip(drawn(exact), drawn(rounded), strict=True)) < 8


def test_a_reference_to_another_document_is_never_fetched(llm):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        with pytest.raises(RequestError, match="cannot be enforced"):
            complete(llm, shaped(json=schema))
        # No grammar reads `$schema` or an unused definition, but a validator might.
        unread = {"$schema": schema["$ref"], "$defs": {"unused": schema}, "const": 1}
        assert complete(llm, shaped(json=unread)).finish_reason == "stop"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
