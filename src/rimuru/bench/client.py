"""HTTP for the load generator.

It uses `http.client` and a thread a stream, so that connections can be opened beforehand and hundreds of
requests leave within milliseconds. No proxy is ever consulted.
"""

import json
import re
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.stream import Stream
from rimuru.units import MIB

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_MAX_ANSWER = 16 * MIB  # of one event, or of a reply that is not streamed
_MAX_REASON = 1000
_POLL_SECONDS = 0.02


class RefusalError(BenchError):
    """The server answered with a status other than 200."""

    def __init__(self, status: int, reason: str) -> None:
        remedy = ": give its key with --api-key" if status in (401, 403) else ""
        super().__init__(f"The server answered {status}: {reason!r}{remedy}")
        self.status = status


class Endpoint:
    def __init__(self, url: str, timeout: float, key: str | None = None) -> None:
        if key is not None and not re.fullmatch(r"[!-~]{1,8192}", key):
            raise BenchError("The API key is empty, too long or not printable ASCII without spaces: check it")
        self.url = url
        self._key = key
        self._headers = {} if key is None else {"Authorization": f"Bearer {key}"}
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
        status, text = self._fetch(path)
        return text if status == 200 else None

    def served_model(self, wanted: str) -> str:
        """`wanted` if the server lists it, and otherwise the first that it lists."""
        status, text = self._fetch("/v1/models")
        if status in (401, 403):
            raise RefusalError(status, self.without_key(text)[:_MAX_REASON])
        try:
            names = [str(model["id"]) for model in json.loads(text)["data"]]
            return wanted if wanted in names else names[0]
        except (ValueError, LookupError, TypeError):
            raise BenchError(
                f"{self.url} lists no model at /v1/models: check --url, or give --served-model-name"
            ) from None

    def post(self, connection: HTTPConnection, path: str, body: bytes) -> None:
        connection.request(
            "POST", self.root + path, body, self._headers | {"Content-Type": "application/json"}
        )

    def events(self, connection: HTTPConnection) -> Generator[bytes, None, None]:
        """The data of each server-sent event in the answer to a `post`."""
        with connection.getresponse() as response:
            if response.status != 200:
                reason = self.without_key(response.read(_MAX_ANSWER).decode(errors="replace"))
                raise RefusalError(response.status, reason[:_MAX_REASON])
            while line := response.readline(_MAX_ANSWER):
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    yield data

    def without_key(self, text: str) -> str:
        """Some servers repeat a key in their errors, which end up in result files."""
        return re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "<key>", text) if self._key else text

    def _fetch(self, path: str) -> tuple[int, str]:
        with self.explaining_failures(), closing(self.connect()) as connection:
            connection.request("GET", self.root + path, headers=self._headers)
            response = connection.getresponse()
            return response.status, response.read(_MAX_ANSWER).decode(errors="replace")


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
        for stream, connection, body in prepared:
            stream.sent = time.perf_counter()
            self._endpoint.post(connection, "/v1/completions", body)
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
        except RefusalError as error:
            self._failures.append(CaseError(str(error)) if 400 <= error.status < 500 else error)
        except BenchError as error:
            self._failures.append(error)
        self._news.set()

    def _read_events(self, connection: HTTPConnection, stream: Stream) -> None:
        with closing(self._endpoint.events(connection)) as events:
            for data in events:
                stream.receive(data, time.perf_counter())
                if stream.done:
                    return
                if len(stream.times) == 2:
                    self._news.set()
        raise BenchError("The server closed a stream before its end: see its log")
