"""Processes that end when those that they work with say so or are gone, and at no signal."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from rimuru.errors import RimuruError

# Ctrl-C and a service manager signal every process. The server may still have requests to finish.
_SHELTERED = (signal.SIGINT, signal.SIGTERM)

# What this process does, from another thread, when one of its ranks fails. A user's own does nothing: there
# the engine's next call raises the error.
responses_to_failure: list[Callable[[RimuruError], None]] = []


@contextmanager
def sheltering() -> Iterator[None]:
    """A process that starts inside holds the signals back until it calls `ignore_signals`."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SHELTERED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def ignore_signals() -> None:
    for number in _SHELTERED:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SHELTERED)


def start_sheltered(process: BaseProcess) -> None:
    """The process must call `depend_on_parent`."""
    resource_tracker.ensure_running()  # whose start would unblock the signals
    with sheltering():
        process.start()


def start_program(module: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
    """Runs a module in a new interpreter, which unlike `multiprocessing` never runs the user's script again.

    It finds the modules that this process does, and draws no progress bars. `options` are `Popen`'s.
    """
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TQDM_DISABLE": "1",
    }
    with sheltering():
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)], env=variables, **options
        )


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """For the block, and for the processes that start in it."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def depend_on_parent() -> None:
    ignore_signals()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A loop would notice only between steps, and loading may take minutes."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
