"""What crosses between the server's process and the engine's: pickles, each after its length.

Only these two processes hold the socket.
"""

import pickle
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.engine.interface import SteppingEngine
from rimuru.engine.ipc.pixels import SharedPixels
from rimuru.errors import RimuruError
from rimuru.images import PromptImage
from rimuru.records import EngineStats, Limits, Refused, TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.utils.progress import Stage

HEADER = struct.Struct("!I")
_READ_SECONDS = 0.005  # between two steps, for the rest of a command that keeps coming


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


class Launch(NamedTuple):
    """How the engine's process makes its engine. A source may import torch, so it too is made there."""

    open_source: Callable[[], ModelSource]
    open_engine: Callable[[ModelSource, EngineConfig], SteppingEngine]
    config: EngineConfig


class Add(NamedTuple):
    """One choice: `params.n` is 1."""

    request_id: str
    prompt: Sequence[int]
    params: SamplingParams
    images: tuple[PromptImage, ...] = ()


class Abort(NamedTuple):
    request_id: str


class Pause(NamedTuple):
    request_id: str
    paused: bool


class Peek:
    """Asks which experts are resident."""


class Sleep(NamedTuple):
    level: int


class WakeUp:
    pass


class SleepOutcome(NamedTuple):
    """Answers each `Sleep` and each `WakeUp`."""

    is_asleep: bool
    problem: str | None


class Ready(NamedTuple):
    limits: Limits
    stats: EngineStats


Command = Add | Abort | Pause | Peek | Sleep | WakeUp
# The engine sends the tokenizer's folder, then `Ready`, then updates. Stages come whenever it loads weights.
# An error is its last message.
Update = list[TokenEvent] | EngineStats | Refused | SleepOutcome
Report = Stage | Path | Ready | Update | RimuruError


class ServerGone(Exception):
    """The server has closed its end."""


class Channel:
    """The engine's end of the socket. What the server is slow to take waits here, and the engine goes on."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._writing = threading.RLock()
        self._pixels = SharedPixels()

    def send(self, report: Report) -> None:
        """This and `flush` are for any thread."""
        with self._writing:
            self._outgoing += frame(report)
            self._write()

    def receive(self, wait: bool) -> list[Command]:
        """Every command that has arrived; with `wait`, at least one."""
        while True:
            self._write()
            commands = self._read_commands()
            if commands or not wait:
                return commands
            self._wait_for(select.POLLIN | (select.POLLOUT if self._outgoing else 0))

    def flush(self) -> None:
        while self._outgoing:
            self._wait_for(select.POLLOUT)
            self._write()

    def _read_commands(self) -> list[Command]:
        """The socket holds a small part of an image, so it would take many steps to come a part at a time."""
        commands, deadline = [], time.monotonic() + _READ_SECONDS
        while True:
            self._read()
            commands += self._take_whole_frames()
            if not (self._incoming and time.monotonic() < deadline and self._wait_for(select.POLLIN, 1)):
                return [self._with_pixels(command) for command in commands]

    def _with_pixels(self, command: Command) -> Command:
        if isinstance(command, Add) and command.images:
            return command._replace(images=tuple(map(self._pixels.received, command.images)))
        return command

    def _wait_for(self, events: int, milliseconds: int | None = None) -> bool:
        poller = select.poll()
        poller.register(self._connection, events)
        return bool(poller.poll(milliseconds))

    def _write(self) -> None:
        try:
            with self._writing:
                while self._outgoing:
                    del self._outgoing[: self._connection.send(self._outgoing)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outgoing.clear()  # the next read finds the socket closed, between two steps

    def _read(self) -> None:
        try:
            while data := self._connection.recv(1 << 16):
                self._incoming += data
        except BlockingIOError:
            return
        except ConnectionError:
            pass
        raise ServerGone

    def _take_whole_frames(self) -> list[Any]:
        messages = []
        while len(self._incoming) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[HEADER.size : end]))
            del self._incoming[:end]
        return messages
