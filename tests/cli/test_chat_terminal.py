"""`rimuru chat` as a process: on a terminal, and with a server of its own."""

import json
import os
import pty
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.checkpoints import save_tiny
from tests.support.scripted import TEMPLATE, launched_scripted, save_tokenizer
from tests.support.serving import ROOT, Server

CHAT = [sys.executable, "-m", "rimuru", "chat"]
CODE = "def f():\n\n\treturn 1\ntell;"


class Terminal:
    def __init__(self, process, end):
        self.process, self._end = process, end

    def type(self, text):
        os.write(self._end, text.replace("\n", "\r").encode())

    def until(self, pattern):
        shown = b""
        while not (match := re.search(pattern, shown.decode(errors="replace"), re.DOTALL)):
            assert select.select([self._end], [], [], 240)[0], shown
            shown += os.read(self._end, 1 << 16)
        return match


@contextmanager
def chatting(*arguments):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*CHAT, *arguments], cwd=ROOT, env=variables, process_group=0, **streams
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)


def test_pasted_lines_are_one_message(tmp_path):
    pastes = [f"{CODE}\n"]
    if "GNU" in pytest.importorskip("readline").__doc__:
        pastes.append(f"\x1b[200~{CODE}\x1b[201~\n")
    with launched_scripted(save_tokenizer(tmp_path)) as server:
        for paste in pastes:
            with chatting("--url", server.wait_until_healthy().url) as terminal:
                terminal.until("> ")
                terminal.type(paste)
                prompt = json.loads(terminal.until(r'"prompt": (\[.*?\])')[1])
                assert bytes(prompt[1:]).decode() == f"[user]{CODE}\n[assistant]"


@pytest.mark.parametrize("ending", ["/exit", "kill"])
def test_a_model_gets_a_server_that_outlives_ctrl_c_but_not_the_chat(tmp_path, ending):
    save_tiny("qwen3_moe", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with chatting(str(tmp_path), "--device", "cpu", "--max-model-len", "64") as terminal:
        terminal.until("Talking to .*> ")
        children = psutil.Process(terminal.process.pid).children(recursive=True)
        servers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        assert servers and all(os.getpgid(child.pid) != terminal.process.pid for child in servers)
        terminal.type("a" * 99 + "\n")
        terminal.until("maximum context length is 64.*> ")
        terminal.type("hi\n")
        assert "rimuru: error" not in terminal.until(r"hi.*\n(\x1b\[\?2004h)?> ")[0]
        terminal.process.kill() if ending == "kill" else terminal.type("/exit\n")
        assert Server(terminal.process, None).ends_with(children) == (-9 if ending == "kill" else 0)


def test_a_model_that_cannot_start_says_why(tmp_path):
    result = subprocess.run([*CHAT, str(tmp_path)], input="hi\n", capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout) == (1, "")
    assert "config.json" in result.stderr and "Traceback" not in result.stderr
