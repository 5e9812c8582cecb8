"""Processes for work that a request or a checkpoint can make endless, since a thread cannot be stopped."""

import atexit
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from rimuru.errors import RimuruError

logger = logging.getLogger(__name__)

MAX_WORKERS = 4
MAX_WAIT_SECONDS = 20.0  # by the clock, for a worker that is stopped and so uses no CPU time


class OutOfTime(Exception):
    """The script's own timer of CPU time ended it, so the job is to blame."""


class Workers:
    """Started as they are needed, and kept until this process ends. Several threads may ask at once."""

    def __init__(self, script: str, *arguments: str) -> None:
        """The script's first argument is the descriptor of its connection, and `arguments` follow."""
        self._command = script, *arguments
        self._forget()
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)  # two processes must not read one worker's answers

    def ask(self, job: bytes) -> bytes:
        """Raises `OutOfTime`, or `RimuruError` where the worker met with an accident."""
        with self._turns:
            worker = self._take_idle() or _Worker(*self._command)
            try:
                answer = worker.ask(job)
            except BaseException:
                worker.stop()  # its answer may still be on the way
                raise
            self._idle.append(worker)
            return answer

    def _forget(self) -> None:
        self._turns = threading.Semaphore(MAX_WORKERS)
        self._idle: list[_Worker] = []

    def _stop(self) -> None:
        while worker := self._take_idle():
            worker.stop()

    def _take_idle(self) -> "_Worker | None":
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return None
            if worker.is_alive:
                return worker
            worker.stop()


class _Worker:
    def __init__(self, script: str, *arguments: str) -> None:
        self._name = Path(script).stem
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno()), *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server, whose end ends this too
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, job: bytes) -> bytes:
        deadline = threading.Timer(MAX_WAIT_SECONDS, self._process.kill)  # which ends a blocked write too
        deadline.start()
        try:
            self._connection.send_bytes(job)
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            status = self._process.wait()
        finally:
            deadline.cancel()
        if status == -signal.SIGPROF:
            raise OutOfTime
        message = (
            f"The process {self._name} died or gave no answer in {MAX_WAIT_SECONDS:g} s (status {status}), "
            "and is replaced: send the request again"
        )
        logger.error(message)
        raise RimuruError(message)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
