"""Follows each request from its first byte to its last: for `/load`, for draining and for the log."""

import logging
import time
from collections.abc import Container
from dataclasses import dataclass, field

from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rimuru.server.generation import Generation

logger = logging.getLogger(__name__)


@dataclass
class Visit:
    """A route finds its own in `request.state.visit`. Times are `time.monotonic`'s."""

    path: str
    arrived: float = field(default_factory=time.monotonic)
    status: int | None = None  # None: the client left before one was sent
    generation: Generation | None = None
    is_answered: bool = False  # to the last byte

    def describe(self) -> str:
        """Holds nothing that the client wrote, so no error's message either: those may quote the request."""
        fields = [f"POST {self.path} status={self.status or 'none'}"]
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
        if not self.is_answered and self.status != 500:
            return "disconnect"
        return ",".join(sorted(generation.finish_reasons)) if generation.is_over else "error"


@dataclass
class Traffic:
    open: int = 0  # requests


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
            if self._logs:
                logger.info("%s", visit.describe())
