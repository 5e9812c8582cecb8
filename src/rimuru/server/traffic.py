"""Follows each request from its first byte to its last, for `/load`, draining, the log and the metrics."""

import logging
import time
import uuid
from collections.abc import Container
from dataclasses import dataclass, field
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rimuru.errors import RequestError
from rimuru.server.errors import ID_HEADER, error_response
from rimuru.server.generation import Generation

logger = logging.getLogger(__name__)

MAX_ID_LENGTH = 256


@dataclass
class Visit:
    """A route finds its own in `request.state.visit`. Times are `time.monotonic`'s."""

    path: str
    arrived: float = field(default_factory=time.monotonic)
    status: int | None = None  # None: the client left before one was sent
    generation: Generation | None = None
    is_answered: bool = False  # to the last byte
    key: str = ""  # its name
    request_id: str = ""

    @property
    def outcome(self) -> str:
        if not self.is_answered and self.status != 500:
            return "aborted"
        if self.status == 200:
            return "ok" if self.generation is None or self.generation.is_over else "error"
        return "error" if self.status == 500 else "refused"

    def describe(self) -> str:
        """Of what the client wrote it holds only the id. An error's message may quote the request."""
        fields = [f"POST {self.path}", *[f"key={self.key}"] * bool(self.key)]
        fields.append(f"id={quote(self.request_id, ':/+@', 'latin-1')} status={self.status or 'none'}")
        if (generation := self.generation) is not None:
            usage = generation.usage()
            fields.append(
                f"end={self._ending(generation)} prompt_tokens={usage.prompt} cached_tokens={usage.cached} "
                f"reply_tokens={usage.reply}"
            )
            if generation.first_token is not None:
                fields.append(f"first_token={generation.first_token - self.arrived:.3f}s")
        return " ".join([*fields, f"total={time.monotonic() - self.arrived:.3f}s"])

    def _ending(self, generation: Generation) -> str:
        if self.outcome == "aborted":
            return "disconnect"
        return ",".join(sorted(generation.finish_reasons)) if generation.is_over else "error"


class Traffic:
    def __init__(self) -> None:
        self.open = 0  # requests
        self._registry = registry = CollectorRegistry()
        labels = ("key", "outcome", "status")
        self._requests = Counter("rimuru:requests", "HTTP requests that ended.", labels, registry=registry)
        self._tokens = Counter("rimuru:tokens", "Their tokens.", ("key", "kind"), registry=registry)

    def count(self, visit: Visit) -> None:
        self._requests.labels(visit.key, visit.outcome, visit.status or "none").inc()
        if visit.generation is not None and visit.generation.first_token is not None:
            usage = visit.generation.usage()
            for kind in ("prompt", "cached", "reply"):
                self._tokens.labels(visit.key, kind).inc(getattr(usage, kind))

    def render(self) -> bytes:
        return generate_latest(self._registry)


class RequestIds:
    """Every answer carries the id that its request brought, or else a new one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, request_id = self._app, Headers(scope=scope).get(ID_HEADER, "")
        if len(request_id) > MAX_ID_LENGTH:
            error = RequestError(f"X-Request-Id has over {MAX_ID_LENGTH} characters: send a shorter one")
            app, request_id = error_response(scope, error), ""
        request_id = scope.setdefault("state", {})["request_id"] = request_id or uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[ID_HEADER] = request_id
            await send(message)

        await app(scope, receive, send_with_id)


class TrafficMeter:
    """Plain ASGI, like `KeyGuard`. It passes over the GET routes, which monitors call every second."""

    def __init__(self, app: ASGIApp, traffic: Traffic, paths: Container[str], logs: bool) -> None:
        self._app, self._traffic, self._paths, self._logs = app, traffic, paths, logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (path := get_route_path(scope)) not in self._paths:
            await self._app(scope, receive, send)
            return
        visit = scope.setdefault("state", {})["visit"] = Visit(path)
        has_left = False

        async def noting_receive() -> Message:
            nonlocal has_left
            message = await receive()
            has_left = has_left or message["type"] == "http.disconnect"
            return message

        async def noting_send(message: Message) -> None:
            await send(message)
            if has_left:
                return
            if message["type"] == "http.response.start":
                visit.status = message["status"]
            elif not message.get("more_body"):
                visit.is_answered = True

        self._traffic.open += 1
        try:
            await self._app(scope, noting_receive, noting_send)
        except Exception:
            visit.status = 500  # which the layer above sends
            raise
        finally:
            self._traffic.open -= 1
            visit.key, visit.request_id = scope["state"].get("owner", ""), scope["state"]["request_id"]
            self._traffic.count(visit)
            if self._logs:
                logger.info("%s", visit.describe())
