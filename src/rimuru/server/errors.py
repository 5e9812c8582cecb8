"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rimuru.errors import EngineError, RequestError, RimuruError


class UnknownModel(RequestError):
    pass


class BodyTooLarge(RequestError):
    pass


class Unavailable(RimuruError):
    """The server is loading, stopping or has lost its engine."""


_STATUSES = {UnknownModel: 404, BodyTooLarge: 413, RequestError: 400, Unavailable: 503, EngineError: 500}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
    if status is None:
        return 500, _body(500, "The server failed on this request: its log has the cause")
    if isinstance(error, RequestError):
        return status, _body(status, str(error), error.param, error.code)
    return status, _body(status, str(error))


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RimuruError)
    @app.exception_handler(ClientDisconnect)  # while sending its body: nobody reads the answer
    @app.exception_handler(Exception)  # unlike the others, this kind is still logged
    async def failed(request: Request, error: Exception) -> JSONResponse:
        status, body = describe(error)
        return JSONResponse(body, status)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return JSONResponse(_body(error.status_code, message), error.status_code, error.headers)


def _body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    message = message.encode(errors="backslashreplace").decode()  # it may quote a file name that is not UTF-8
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
