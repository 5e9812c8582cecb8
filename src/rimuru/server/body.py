"""Reads a request's body."""

import asyncio
import codecs
from typing import Any

from fastapi import Request

from rimuru.errors import RequestError
from rimuru.server import listener
from rimuru.server.errors import BodyTooLarge, BodyTooSlow
from rimuru.text.surrogates import parse_json
from rimuru.utils.units import MIB, format_size

MAX_BODY_BYTES = 8 * MIB
MAX_BRACKETS = 500_000  # each may open a list or an object, and every stream waits while those are made


async def read_json(request: Request) -> dict[str, Any]:
    declared = int(request.headers.get("content-length", 0))
    body = await _read(request) if declared <= MAX_BODY_BYTES else bytearray()
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise BodyTooLarge(
            f"The request's body is over the limit of {format_size(MAX_BODY_BYTES)}: send less"
        )
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise BodyTooLarge(f"The request's body has over {MAX_BRACKETS} opening brackets: send less")
    try:
        fields = parse_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object")
    return fields


async def _read(request: Request) -> bytearray:
    """Stops once the body is over the limit."""
    body, seconds = bytearray(), listener.STALL_SECONDS
    try:
        async with asyncio.timeout(seconds) as silence:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    break
                silence.reschedule(asyncio.get_running_loop().time() + seconds)
    except TimeoutError:
        raise BodyTooSlow(
            f"The request's body stopped arriving for {seconds:g} s: check its Content-Length"
        ) from None
    return body
