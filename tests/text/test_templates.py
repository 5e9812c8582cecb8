"""Chat templates render as in transformers, and one from an untrusted checkpoint can harm nothing."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from rimuru.errors import RequestError, StartupError
from rimuru.text import template_worker, templates, workers
from rimuru.text.chat import Tool
from rimuru.text.tokenizer import Tokenizer, read_template
from tests.support.families import ADD
from tests.support.scripted import save_tokenizer, user

CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"b": "<é", "a": 1}}}
TOOL_LOOP = [
    *user("Add."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    *user("Again."),
    {"role": "assistant", "content": " It is"},
]
FEATURES = (
    "  {% for message in messages %}\n{% if loop.first %}{% continue %}{% endif %}\n"
    "{% generation %}{% set hidden = 1 %}{{ message.content | trim }};{% endgeneration %}{{ hidden }}"
    "{% endfor %}{{ tools | tojson(indent=1) }}{{ strftime_now('%%') }}{{ documents }}{{ eos_token }}"
)
_TWICE = "{% set s = namespace(text='ab') %}{% for _ in range(99) %}{% set s.text = s.text ~ s.text %}"


def with_template(folder, source):
    return Tokenizer(save_tokenizer(folder, source))


def assert_renders_as_transformers(tokenizer):
    for ending in ("ask", "none", "continue"):
        for tools in ([], [Tool(**ADD).declaration()]):
            expected = tokenizer.pretrained.apply_chat_template(
                TOOL_LOOP,
                tools=tools or None,
                add_generation_prompt=ending == "ask",
                continue_final_message=ending == "continue",
                tokenize=False,
            )
            assert tokenizer.render(TOOL_LOOP, tools, {}, ending) == expected


def test_each_familys_template_renders_as_in_transformers(speaker):
    assert_renders_as_transformers(speaker.tokenizer)


def test_transformers_additions_to_jinja_are_all_there(tmp_path):
    save_tokenizer(tmp_path, FEATURES)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("With tools: " + FEATURES)
    assert_renders_as_transformers(Tokenizer(tmp_path))
    ours, theirs = template_worker.environment(), _compile_jinja_template("").environment
    assert (set(ours.filters), set(ours.globals)) == (set(theirs.filters), set(theirs.globals))


def test_a_message_that_the_template_hides_cannot_be_continued(tmp_path):
    with pytest.raises(RequestError, match="cannot be continued"):
        with_template(tmp_path, "{{ messages[0].content }}").render(TOOL_LOOP, [], {}, "continue")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception.__globals__.sys.modules.os.mkdir('MARK') }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os.mkdir('MARK') }}", "unsafe"),
        ("{{ (''|attr('__class__')).__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ '{0.__class__.__mro__}'.format(messages) }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 'a' * 10 ** 10 }}", "takes over 512.00 MiB"),
        ("{{ 'a'.ljust(10 ** 10) }}", "takes over 512.00 MiB"),
        ("{{ messages[0].content * 10 ** 8 }}", "writes over 67108864 characters"),
        (_TWICE + "{% endfor %}", "takes over 512.00 MiB"),
    ],
)
def test_a_template_reaches_no_code_no_file_and_little_memory(tmp_path, tokenizer, source, cause):
    hostile = with_template(tmp_path, source.replace("MARK", str(tmp_path / "mark")))
    with pytest.raises(RequestError, match=cause):
        hostile.render(user("h"), [], {}, "ask")
    assert not (tmp_path / "mark").exists()
    assert "hi" in tokenizer.render(user("hi"), [], {}, "ask")


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 7 ** (7 ** 11) > 1 }}",  # one operation, which Jinja works out while it compiles
    ],
)
def test_a_template_that_never_ends_is_stopped_and_holds_up_no_other(
    tmp_path, tokenizer, monkeypatch, source
):
    monkeypatch.setattr(templates, "MAX_RENDER_SECONDS", 0.4)
    with ThreadPoolExecutor(1) as thread:
        endless = thread.submit(with_template(tmp_path, source).render, user("hi"), [], {}, "ask")
        while not endless.done():
            assert "hi" in tokenizer.render(user("hi"), [], {}, "ask")
    with pytest.raises(RequestError, match=r"over 0\.4 s to render, so send fewer"):
        endless.result()


def test_a_given_template_that_never_compiles_stops_the_start(monkeypatch):
    monkeypatch.setattr(templates, "MAX_RENDER_SECONDS", 0.2)
    with pytest.raises(StartupError, match="not a valid template"):
        read_template("{{ messages }}{{ 7 ** (7 ** 11) > 1 }}")


def test_threads_get_their_own_text_from_few_workers_and_killed_ones_are_replaced(tokenizer):
    def shows(number):
        return f"[{number}]" in tokenizer.render(user(f"[{number}]"), [], {}, "ask")

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(shows, range(100)))
    pids = [worker._process.pid for worker in templates._workers._idle]
    assert 1 <= len(pids) <= workers.MAX_WORKERS
    for pid in pids:
        psutil.Process(pid).kill()
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert shows(0)


def test_a_variable_that_is_not_data_is_refused(tokenizer):
    with pytest.raises(RequestError, match="must be plain data"):
        tokenizer.render(user("hi"), [], {"now": lambda: 0}, "ask")
