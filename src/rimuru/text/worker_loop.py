"""The loop of a worker's process, which holds each job to a time and all of them to a memory.

Workers that need nothing else of the package run it by its path, which halves their time to start.
"""

import contextlib
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil


def _limit_memory(more_bytes: int) -> None:
    most = psutil.Process().memory_info().vms + more_bytes
    with contextlib.suppress(ValueError):  # a lower limit holds already, or this is macOS
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def serve(connection: Connection, memory_bytes: int | None, answer: Callable[..., bytes]) -> None:
    """A job is its seconds of CPU time, and then the arguments of `answer`."""
    if memory_bytes is not None:
        _limit_memory(memory_bytes)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside one long operation
    with contextlib.suppress(EOFError, ConnectionError):  # the server has gone
        while True:
            connection.send_bytes(_timed(answer, *connection.recv()))


def _timed(answer: Callable[..., bytes], seconds: float, *job: object) -> bytes:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    result = answer(*job)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result
