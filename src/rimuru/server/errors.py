"""Errors, in the shape of the protocol that was spoken."""

from typing import NamedTuple

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import get_route_path
from starlette.types import Scope

from rimuru.errors import EngineError, RequestError, RimuruError
from rimuru.text.fields import Json
from rimuru.text.prompts import PromptTooLong

ID_HEADER = "x-request-id"


class Unauthorized(RequestError):
    pass


class Forbidden(RequestError):
    pass


class UnknownModel(RequestError):
    pass


class NotStored(RequestError):
    """An id that the Responses store does not hold for this key."""


class BodyTooLarge(RequestError):
    pass


class BodyTooSlow(RequestError):
    pass


class QueueFull(RequestError):
    pass


class Unavailable(RimuruError):
    """The server is loading, stopping or has lost its engine."""


_STATUSES = {
    Unauthorized: 401,
    Forbidden: 403,
    UnknownModel: 404,
    NotStored: 404,
    BodyTooSlow: 408,
    BodyTooLarge: 413,
    QueueFull: 429,
    RequestError: 400,
    Unavailable: 503,
    EngineError: 500,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None


def openai_error(error: Exception) -> Json:
    status, message, param, code = _describe(error)
    if isinstance(error, PromptTooLong):  # agents look for these words, and then shorten their history
        message = f"This model's maximum context length is {error.limit} tokens. {message}"
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(error: Exception) -> Json:
    status, message, _, _ = _describe(error)
    if isinstance(error, PromptTooLong):  # likewise
        message = f"prompt is too long: {error.length} tokens > {error.limit - 1} maximum. {message}"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    path, status = get_route_path(scope), _describe(error).status
    body = anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)
    return JSONResponse(
        body, status, error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    )


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RimuruError)
    @app.exception_handler(ClientDisconnect)  # while sending its body: nobody reads the answer
    @app.exception_handler(Exception)  # unlike the others, this kind is still logged
    async def failed(request: Request, error: Exception) -> JSONResponse:
        response = error_response(request.scope, error)
        if request_id := getattr(request.state, "request_id", None):  # a crash is answered outside all layers
            response.headers[ID_HEADER] = request_id
        return response

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        path = get_route_path(request.scope)
        meant = {f"/v1{path}", path.removeprefix("/v1")} - {path}
        for route in meant.intersection(getattr(each, "path", None) for each in app.routes):
            message += f". The route is {route}: check where the client's base URL has /v1"
        return error_response(request.scope, HTTPException(error.status_code, message, error.headers))


def _describe(error: Exception) -> _Failure:
    if isinstance(error, HTTPException):
        return _Failure(error.status_code, error.detail)
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
    if status is None:
        return _Failure(500, "The server failed on this request: its log has the cause")
    message = str(error).encode(errors="backslashreplace").decode()  # it may quote a name that is not UTF-8
    if isinstance(error, RequestError):
        return _Failure(status, message, error.param, error.code)
    return _Failure(status, message)
