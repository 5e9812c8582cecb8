"""Guards the routes with `--api-key`."""

import hmac
from collections.abc import Iterator, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from rimuru.server.errors import Unauthorized, error_response

OPEN_PATHS = ("/health", "/")  # the second is the dashboard's page, which holds no data


class KeyGuard:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide a client's leaving from the route."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        error = Unauthorized(
            "The API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            code="invalid_api_key",
        )
        await error_response(scope["path"], error)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        return any(hmac.compare_digest(given, key) for given in _offered(scope) for key in self._keys)


def _offered(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
