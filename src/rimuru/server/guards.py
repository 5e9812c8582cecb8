"""Who may call: holders of an API key, and no page of another site.

These are plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide a client's leaving from the route.
"""

import hashlib
import ipaddress
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from rimuru.server.errors import Forbidden, Unauthorized, error_response
from rimuru.server.keys import Caller, Keyring

OPEN_PATHS = ("/health", "/ping", "/live", "/", "")  # the last two are the dashboard's empty page
_OWN_NAMES = ("localhost", "*.localhost")


class KeyGuard:
    """A route finds in `request.state.owner` whose request it is: the key's name, or "" with no keys."""

    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app, self._keyring = app, keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keyring = self._keyring
        caller = next(filter(None, map(keyring.find, _offered(scope))), Caller(""))
        scope.setdefault("state", {}).update(owner=caller.name, may_administer=keyring.may_administer(caller))
        if caller.name or not keyring.is_needed or get_route_path(scope) in OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        error = Unauthorized(
            "The API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            code="invalid_api_key",
        )
        await error_response(scope, error)(scope, receive, send)


def require_admin(request: Request) -> None:
    """For a route that acts on everybody's requests."""
    if not request.state.may_administer:
        raise Forbidden(f"The key {request.state.owner!r} may not do this: use one that is marked admin")


def private_salt(owner: str, salt: str | None) -> str | None:
    """The salt that the engine sees. No choice of salt reaches another owner's prefixes."""
    if not owner:
        return salt
    return hashlib.sha256(f"{owner} {salt or ''}".encode(errors="surrogatepass")).hexdigest()


class SiteGuard:
    """Refuses what a browser sends for another site's page without asking the server first.

    That is any request after DNS rebinding, which only its `Host` gives away, and a POST whose body is not
    declared as JSON. For one that is, the browser sends a preflight, which CORS answers.
    """

    def __init__(self, app: ASGIApp, hosts: Sequence[str], origins: Sequence[str]) -> None:
        self._app, self._hosts, self._origins = app, (*hosts, *_OWN_NAMES), origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "localhost").lower()  # HTTP/1.0 has none, and no browser speaks it
        if not self._answers_to(re.sub(r"\.?(:\d*)?$", "", host)):
            error = Forbidden(
                f"This server does not answer to the host {host[:100]!r}: call it by its address, "
                "or start it with that name in --allowed-hosts"
            )
        elif scope["method"] == "POST" and self._is_from_another_site(headers, host):
            error = Forbidden(
                f"Pages of {headers['origin'][:100]!r} may not call this server: "
                "start it with that origin in --allowed-origins"
            )
        else:
            await self._app(scope, receive, send)
            return
        await error_response(scope, error)(scope, receive, send)

    def _answers_to(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._hosts)
        return True

    def _is_from_another_site(self, headers: Headers, host: str) -> bool:
        if "origin" not in headers or "*" in self._origins:
            return False
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        return not is_json and headers["origin"] not in (f"http://{host}", f"https://{host}", *self._origins)


def _offered(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
