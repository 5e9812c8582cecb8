"""Messages between rank 0 and each other rank, on the CPU. Importing this does not import torch.

They may cross a network, so they are JSON, which can name no code. A record arrives as a list or a dict,
which `restore` turns back into the type that the receiver expects.

A thread reads each link, so that a rank's end is noticed even while the main thread waits for the device.
"""

import json
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from queue import SimpleQueue
from typing import Any, BinaryIO

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from rimuru.errors import EngineError, RimuruError, StartupError

_HEADER = struct.Struct("!I")  # a message's length

OnFailure = Callable[[RimuruError], None]

_REPORT_SECONDS = 2  # for the report that explains a broken link or collective


class _Farewell:
    """The last message of a rank that ends as it should. A rank that fails sends its error instead."""


def restore(kind: Any, message: object) -> Any:
    return _adapter(kind).validate_python([message])[0]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Of a list, since a bare dataclass takes no settings."""
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))


def _to_json(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return {"$array": value.tolist()}
    return sorted(value) if isinstance(value, frozenset) else asdict(value)


def _from_json(fields: dict[str, Any]) -> object:
    return np.array(fields["$array"]) if "$array" in fields else fields


def _frame(kind: str, body: object = None) -> bytes:
    data = json.dumps([kind, body], default=_to_json, separators=(",", ":")).encode()
    return _HEADER.pack(len(data)) + data


def _last_frame(error: RimuruError | None) -> bytes:
    if error is None:
        return _frame("farewell")
    return _frame("startup error" if isinstance(error, StartupError) else "error", str(error))


def _read_frame(stream: BinaryIO) -> Any:
    (size,) = _HEADER.unpack(stream.read(_HEADER.size))
    kind, body = json.loads(stream.read(size), object_hook=_from_json)
    if kind == "message":
        return body
    return (
        _Farewell()
        if kind == "farewell"
        else {"startup error": StartupError, "error": EngineError}[kind](body)
    )


class Links:
    """For one thread. Rank 0 has a connection to every other rank, and those have one to it."""

    def __init__(
        self, rank: int, connections: Mapping[int, socket.socket], on_failure: Iterable[OnFailure] = ()
    ) -> None:
        """Each of `on_failure` is called once, from any thread, when a rank fails or is gone."""
        self.rank, self._connections = rank, dict(sorted(connections.items()))
        self.on_failure = list(on_failure)
        self.failure: RimuruError | None = None
        self._inboxes: dict[int, SimpleQueue[Any]] = {other: SimpleQueue() for other in self._connections}
        self._ended, self._lock, self._closed = threading.Event(), threading.Lock(), False
        for other, connection in self._connections.items():
            threading.Thread(
                target=self._listen, args=(other, connection.makefile("rb")), daemon=True
            ).start()

    def send(self, message: object) -> None:
        """From rank 0 to all others, or from another to rank 0."""
        self.check()
        data = _frame("message", message) if self._connections else b""
        for other, connection in self._connections.items():
            try:
                connection.sendall(data)
            except OSError:
                raise self.explain(_gone(other)) from None

    def receive(self, other: int = 0) -> Any:
        self.check()
        message = self._inboxes[other].get()
        self.check()
        if isinstance(message, _Farewell):
            raise _gone(other)
        return message

    def gather(self, value: object) -> list[Any]:
        """Every rank gives a value, and gets all of them in the ranks' order."""
        if self.rank:
            self.send(value)
            return self.receive()
        values = [value, *map(self.receive, self._connections)]
        self.send(values)
        return values

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    def explain(self, symptom: RimuruError) -> RimuruError:
        """The failure of another rank, if that is soon known; otherwise `symptom`."""
        self._ended.wait(_REPORT_SECONDS)
        return self.failure or symptom

    def close(self, error: RimuruError | None = None) -> bool:
        """With an error, the other ranks fail with it. False if the links were closed already."""
        with self._lock:
            if self._closed:
                return False
            self._closed, self.failure = True, error
        for other, connection in self._connections.items():
            with suppress(OSError):
                connection.send(_last_frame(error), socket.MSG_DONTWAIT)
                connection.shutdown(socket.SHUT_WR)
            connection.close()  # in effect, once its thread has stopped reading
            self._inboxes[other].put(_Farewell())
        self._ended.set()
        return True

    def fail(self, error: RimuruError) -> None:
        """From any thread."""
        if self.close(error):
            for respond in list(self.on_failure):
                respond(error)

    def _listen(self, other: int, stream: BinaryIO) -> None:
        with stream:
            while True:
                try:
                    message = _read_frame(stream)
                except Exception:  # one that is cut short, or is no rank's, fails in any of several ways
                    message = _gone(other)
                if isinstance(message, RimuruError):
                    self.fail(message)
                    return
                self._inboxes[other].put(message)
                if isinstance(message, _Farewell):
                    return


def _gone(rank: int) -> EngineError:
    return EngineError(
        f"Rank {rank} was killed, crashed or cannot be reached: see its log, and check whether its "
        "machine or container ran out of RAM"
    )
