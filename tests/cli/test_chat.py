import io
import json
import socket

import pytest

from rimuru.cli.main import main
from rimuru.utils.version import own_version
from tests.support.scripted import TEMPLATE, launched_scripted, save_tokenizer, say


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with launched_scripted(
        save_tokenizer(tmp_path_factory.mktemp("scripted"), TEMPLATE + "{# <think> #}"), "--api-key", "k"
    ) as server:
        yield server.wait_until_healthy().url


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(url, typed="", key="k", flags=()):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(["chat", "--url", url, "--api-key", key, *flags]), *capsys.readouterr()

    return chat


def test_each_turn_carries_the_history(chat, url):
    status, out, _ = chat(f"{url}/v1/", f"\ufeff{say('Nile')}\r\n\r\ntell;\r\n")
    first, second = out.splitlines()
    assert (status, first) == (0, "Nile")
    prompt = bytes(json.loads(second)["prompt"][1:]).decode()
    assert prompt == f"[user]{say('Nile')}\n[assistant]Nile\n[user]tell;\n[assistant]"


def test_a_refused_turn_is_reported_and_left_out_of_the_history(chat, url):
    status, out, err = chat(url, "refuse;\ntell;\n")
    assert (status, err) == (1, "rimuru: error: the engine refuses\n")
    assert bytes(json.loads(out)["prompt"][1:]) == b"[user]tell;\n[assistant]"


def test_a_reply_that_fails_does_not_end_the_conversation(chat, url):
    status, out, err = chat(url, f"{say('Nile')}\nfault;\ntell;\n")
    *replies, told = out.splitlines()
    assert (status, replies) == (1, ["Nile", "a"]) and err.startswith("rimuru: error: ")
    prompt = bytes(json.loads(told)["prompt"][1:]).decode()
    assert prompt == f"[user]{say('Nile')}\n[assistant]Nile\n[user]tell;\n[assistant]"


def test_reasoning_is_shown_apart_from_the_answer(chat, url):
    assert chat(url, say("<think>hm\x1b.</think>Nile")) == (0, "Nile\n", "hm\\x1b.\n\n")


def test_a_reply_cannot_command_the_terminal(chat, url):
    assert chat(url, say("\x1b[2Jé\n"))[1] == "\\x1b[2Jé\n\n"


@pytest.mark.parametrize("key", ["", "wrong", "clé"])
def test_a_missing_or_wrong_key_names_the_flag(chat, url, key):
    status, _, err = chat(url, key=key)
    assert status == 1 and "--api-key" in err


def test_no_server_is_a_clear_error(chat):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, _, err = chat(f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert status == 1
    assert "start one with `rimuru serve MODEL`" in err


def test_a_url_without_a_scheme_is_explained(chat, url):
    status, _, err = chat(url.removeprefix("http://"))
    assert status == 1
    assert "give one such as http://" in err


def test_a_reset_forgets_all_but_the_system_prompt_and_other_slashes_are_text(chat, url):
    typed = f"{say('Nile')}\n/help\n/reset\n/etc/hosts tell;\n/exit\ntell;\n"
    status, out, err = chat(url, typed, flags=["--system", "Be brief."])
    _, told = out.splitlines()
    assert bytes(json.loads(told)["prompt"][1:]) == b"[system]Be brief.\n[user]/etc/hosts tell;\n[assistant]"
    assert status == 0 and "/reset" in err


@pytest.mark.parametrize(("flags", "remedy"), [(["model"], "only one"), (["-q", "int4"], "name a MODEL")])
def test_flags_for_a_server_of_its_own_are_not_ignored(chat, url, flags, remedy):
    status, _, err = chat(url, flags=flags)
    assert status == 1 and remedy in err


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rimuru {own_version()}\n"
