"""A timed case's requests. With a thread and a ready connection each, hundreds leave in milliseconds."""

import json
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection

from rimuru.bench.client import Endpoint, RefusalError
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.fixed_reply import FixedReply

_POLL_SECONDS = 0.02
GREEDY = {"temperature": 0}


class Flight:
    """Requests that leave together on entering, and are cancelled on leaving if they are still open."""

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        streams: list[FixedReply],
        sampling: Mapping[str, float] = GREEDY,
    ) -> None:
        self.streams = streams
        self._sampling = sampling
        self._endpoint = endpoint
        self._model = model
        self._sockets: list[socket.socket] = []
        self._readers: list[threading.Thread] = []
        self._launched = threading.Event()
        self._news = threading.Event()  # a second token, an end or a failure: what cases wait for
        self._failures: list[BenchError] = []

    def __enter__(self) -> "Flight":
        try:
            with self._endpoint.explaining_failures():
                self._launch()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for open_socket in self._sockets:
            with suppress(OSError):  # its reader has closed it
                open_socket.shutdown(socket.SHUT_RDWR)
        self._launched.set()
        for reader in self._readers:
            reader.join()

    def wait(self, ready: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Returns once `ready` holds or `seconds` have passed. Raises the first failure of any stream."""
        deadline = time.perf_counter() + seconds
        while True:
            self._news.clear()
            if self._failures:
                raise self._failures[0]
            if ready() or time.perf_counter() >= deadline:
                return
            self._news.wait(_POLL_SECONDS)

    def finish(self, seconds: float = float("inf")) -> None:
        self.wait(lambda: all(stream.done for stream in self.streams), seconds)

    def _launch(self) -> None:
        prepared = []
        for stream in self.streams:
            connection = self._endpoint.connect()
            self._sockets.append(connection.sock)
            reader = threading.Thread(target=self._read, args=(connection, stream), daemon=True)
            reader.start()
            self._readers.append(reader)
            prepared.append((stream, connection, self._body(stream)))
        for stream, connection, body in prepared:
            stream.sent = time.perf_counter()
            self._endpoint.post(connection, "/v1/completions", body)
        self._launched.set()

    def _body(self, stream: FixedReply) -> bytes:
        request = {
            "model": self._model,
            "prompt": stream.prompt,
            "max_tokens": stream.max_tokens,
            **self._sampling,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(request, separators=(",", ":")).encode()

    def _read(self, connection: HTTPConnection, stream: FixedReply) -> None:
        self._launched.wait()
        try:
            with self._endpoint.explaining_failures(), closing(connection):
                self._read_events(connection, stream)
        except RefusalError as error:
            self._failures.append(CaseError(str(error)) if 400 <= error.status < 500 else error)
        except BenchError as error:
            self._failures.append(error)
        self._news.set()

    def _read_events(self, connection: HTTPConnection, stream: FixedReply) -> None:
        with closing(self._endpoint.events(connection)) as events:
            for data in events:
                stream.receive(data, time.perf_counter())
                if stream.done:
                    return
                if len(stream.times) == 2:
                    self._news.set()
        raise BenchError("The server closed a stream before its end: see its log")
