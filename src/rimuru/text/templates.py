"""Renders chat templates in worker processes.

Jinja's sandbox keeps a template from files and code, but not from `10 ** 10 ** 10`, and a thread cannot be
stopped. A process can be, and it does not hold up the server's streams while it works.
"""

import atexit
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rimuru.text import template_worker
from rimuru.utils.units import MIB, format_size

MAX_RENDER_SECONDS = 10.0  # of CPU time
MAX_RENDER_BYTES = 512 * MIB
MAX_RENDERED_CHARACTERS = 1 << 26
MAX_WORKERS = 4

_CONTINUE_HERE = "CONTINUE_FINAL_MESSAGE_TAG "  # transformers' own


class TemplateFailure(Exception):
    """The message is the cause alone."""


def check_syntax(source: str) -> None:
    _run(source, None)


def render(source: str, variables: Mapping[str, Any]) -> str:
    return _run(source, dict(variables))


def render_unfinished(source: str, variables: Mapping[str, Any]) -> str:
    """The text up to the end of the last message's content, without whatever would close it."""
    *earlier, last = variables["messages"]
    messages = [*earlier, last | {"content": last["content"] + _CONTINUE_HERE}]
    text, mark, rest = render(source, {**variables, "messages": messages}).rpartition(_CONTINUE_HERE.strip())
    if not mark or last["content"].strip() not in text:
        raise TemplateFailure("it does not show the last message, which therefore cannot be continued")
    return text if rest.startswith(" ") else text.rstrip()  # the template trims messages


def _run(source: str, variables: dict[str, Any] | None) -> str:
    try:
        job = pickle.dumps((MAX_RENDER_SECONDS, source, variables, MAX_RENDERED_CHARACTERS))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise TemplateFailure(f"its variables must be plain data ({error})") from None
    with _workers.borrowed() as worker:
        answer = worker.ask(job)
    outcome, text = answer[:1], answer[1:].decode(errors="surrogatepass")
    if outcome == template_worker.TOO_LARGE:
        raise TemplateFailure(
            f"it takes over {format_size(MAX_RENDER_BYTES)} or writes over {MAX_RENDERED_CHARACTERS} "
            "characters, so send less, or give another --chat-template"
        )
    if outcome == template_worker.FAILED:
        raise TemplateFailure(text)
    return text


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", template_worker.__file__, str(theirs.fileno()), str(MAX_RENDER_BYTES)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server, whose end ends this too
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, job: bytes) -> bytes:
        try:
            self._connection.send_bytes(job)
            return self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            status = self._process.wait()
        if status == -signal.SIGPROF:
            raise TemplateFailure(
                f"they take over {MAX_RENDER_SECONDS:g} s to render, so send fewer, "
                "or give another --chat-template"
            )
        raise TemplateFailure(f"the process that ran it ended with status {status}: see the server's log")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class _Workers:
    """Started as they are needed, and kept until this process ends."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._turns = threading.Semaphore(MAX_WORKERS)
        self._idle: list[_Worker] = []

    @contextmanager
    def borrowed(self) -> Iterator[_Worker]:
        with self._turns:
            worker = self._take_idle() or _Worker()
            try:
                yield worker
            except BaseException:
                worker.stop()  # its answer may still be on the way
                raise
            self._idle.append(worker)

    def stop(self) -> None:
        while worker := self._take_idle():
            worker.stop()

    def _take_idle(self) -> _Worker | None:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return None
            if worker.is_alive:
                return worker
            worker.stop()


_workers = _Workers()
atexit.register(_workers.stop)
os.register_at_fork(after_in_child=_workers.forget)  # two processes must not read one worker's answers
