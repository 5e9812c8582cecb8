"""HTTP for the load generator.

It uses `http.client`, so that connections can be opened beforehand. No proxy is ever consulted.
"""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from rimuru.bench.errors import BenchError
from rimuru.utils.units import MIB

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_MAX_ANSWER = 16 * MIB  # of one event, or of a reply that is not streamed
_MAX_REASON = 1000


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
