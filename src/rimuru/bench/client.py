"""HTTP for the load generator.

It uses `http.client` and a thread a stream, so that connections can be opened beforehand and hundreds of
requests leave within milliseconds. No proxy is ever consulted.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.stream import Stream
from rimuru.units import MIB

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_MAX_ANSWER = 16 * MIB  # of one event, or of a reply that is not streamed
_POLL_SECONDS = 0.02


class Endpoint:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._timeout = timeout
        try:
            parts = urlsplit(url)
            self._kind = _CONNECTIONS[parts.scheme]
            self.host, self._port = parts.hostname or "", parts.port
            if not self.host or parts.username or parts.query:
                raise ValueError(url)
        except (ValueError, KeyError):
            raise BenchError(f"--url is {url!r}: give an address such as http://127.0.0.1:8000") from None
        self.root = parts.path.rstrip("/").removesuffix("/v1")

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise BenchError(
                f"{self.url} was silent for {self._timeout:g} s: raise --timeout if it is only slow"
            ) from None
        except (OSError, HTTPException) as error:
            raise BenchError(f"The connection to {self.url} failed ({error!r}): is the server up?") from None

    def connect(self) -> HTTPConnection:
        connection = self._kind(self.host, self._port or self._kind.default_port, timeout=self._timeout)
        connection.connect()
        return connection

    def get(self, path: str) -> str | None:
        """The reply's text, or None unless its status is 200."""
        with self.explaining_failures(), closing(self.connect()) as connection:
            connection.request("GET", self.root + path)
            response = connection.getresponse()
            return response.read(_MAX_ANSWER).decode(errors="replace") if response.status == 200 else None

    def served_model(self) -> str:
        try:
            return str(json.loads(self.get("/v1/models") or "")["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{self.url} lists no model at /v1/models: is it a Rimuru server?") from None


class Flight:
    """Requests that leave together on entering, and are cancelled on leaving if they are still open."""

    def __init__(self, endpoint: Endpoint, model: str, streams: list[Stream]) -> None:
        self.streams = streams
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
        path, headers = f"{self._endpoint.root}/v1/completions", {"Content-Type": "application/json"}
        for stream, connection, body in prepared:
            stream.sent = time.perf_counter()
            connection.request("POST", path, body, headers)
        self._launched.set()

    def _body(self, stream: Stream) -> bytes:
        request = {
            "model": self._model,
            "prompt": stream.prompt,
            "max_tokens": stream.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(request, separators=(",", ":")).encode()

    def _read(self, connection: HTTPConnection, stream: Stream) -> None:
        self._launched.wait()
        try:
            with self._endpoint.explaining_failures(), closing(connection):
                self._read_events(connection, stream)
        except BenchError as error:
            self._failures.append(error)
        self._news.set()

    def _read_events(self, connection: HTTPConnection, stream: Stream) -> None:
        with connection.getresponse() as response:
            if response.status != 200:
                kind = CaseError if 400 <= response.status < 500 else BenchError
                reason = response.read(1000).decode(errors="replace")
                raise kind(f"The server answered {response.status}: {reason!r}")
            while not stream.done:
                line = response.readline(_MAX_ANSWER)
                if not line:
                    raise BenchError("The server closed a stream before its end: see its log")
                if line.startswith(b"data:"):
                    stream.receive(line[5:].strip(), time.perf_counter())
                    if len(stream.times) == 2:
                        self._news.set()
