"""Reads a request's body."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator

from fastapi import Request

from rimuru.errors import RequestError
from rimuru.server import listener
from rimuru.server.errors import BodyTooLarge, BodyTooSlow
from rimuru.text.fields import Json
from rimuru.text.surrogates import parse_json
from rimuru.utils.units import MIB, format_size

MAX_BODY_BYTES = 8 * MIB
MAX_BRACKETS = 500_000  # each may open a list or an object, and every stream waits while those are made


async def body_parts(request: Request) -> AsyncIterator[bytes]:
    declared, size = int(request.headers.get("content-length", 0)), 0
    parts, seconds = request.stream(), listener.STALL_SECONDS
    while max(declared, size) <= MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(seconds):
                part = await anext(parts, None)
        except TimeoutError:
            raise BodyTooSlow(
                f"The request's body stopped arriving for {seconds:g} s: check its Content-Length"
            ) from None
        if part is None:
            return
        size += len(part)
        yield part
    raise BodyTooLarge(f"The request's body is over the limit of {format_size(MAX_BODY_BYTES)}: send less")


def parse_body(body: bytearray) -> Json:
    """May take long: call it on a thread."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise BodyTooLarge(f"The request's body has over {MAX_BRACKETS} opening brackets: send less")
    started = time.thread_time()
    try:
        fields = parse_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON in UTF-8: {error}") from None
    finally:
        # The parser keeps the GIL, so bodies that follow each other would starve the event loop.
        time.sleep(time.thread_time() - started)
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object")
    return fields
