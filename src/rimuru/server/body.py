"""Reads a request's body."""

import asyncio
import codecs
import math
import re
import string
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from fastapi import Request

from rimuru.errors import RequestError
from rimuru.server import listener
from rimuru.server.errors import BodyTooLarge, BodyTooSlow
from rimuru.text.fields import Json
from rimuru.text.images.settings import MAX_IMAGES
from rimuru.text.surrogates import parse_json
from rimuru.utils.units import MIB, format_size

MAX_BODY_BYTES = 8 * MIB  # besides images
MAX_BODY_WITH_IMAGES = 64 * MIB
MAX_BRACKETS = 500_000  # each may open a list or an object, and every stream waits while those are made
# An image's data URL, or the start of a PNG, JPEG, WebP or GIF in a source of the Messages API.
_BASE64_START = re.compile(rb'url": ?"data:[^",]{0,200},|"data": ?"(?=iVBOR|\\?/9j|UklGR|R0lGO)')
_BASE64 = (string.ascii_letters + string.digits + "+/-_=\\").encode()  # the last is JSON's, as in line breaks
_LEAST_BASE64 = 4096  # bytes. A shorter run counts as text


class _ParserPacing(threading.local):
    """The parser keeps the GIL, so bodies that follow each other would starve the event loop.

    A thread therefore rests for as long as it parsed before it parses again. A lone body never waits.
    """

    _rested_at = -math.inf  # by `_idle_time`

    @contextmanager
    def turn(self) -> Iterator[None]:
        if (owed := self._rested_at - _idle_time()) > 0:
            time.sleep(owed)
        started = time.thread_time()
        try:
            yield
        finally:
            self._rested_at = _idle_time() + time.thread_time() - started


def _idle_time() -> float:
    """A clock that stands still while this thread computes."""
    return time.monotonic() - time.thread_time()


_pacing = _ParserPacing()


async def body_parts(request: Request, most: int) -> AsyncIterator[bytes]:
    declared, size = int(request.headers.get("content-length", 0)), 0
    parts, seconds = request.stream(), listener.STALL_SECONDS
    while max(declared, size) <= most:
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
    raise BodyTooLarge(f"The request's body is over the limit of {format_size(most)}: send less")


def text_bytes(json: bytes | bytearray, most: int) -> int:
    """Those that are not in an image. Beyond `most`, the count may be too high."""
    position = skipped = 0
    for _ in range(2 * MAX_IMAGES):
        if not (found := _BASE64_START.search(json, position, skipped + most)):
            break
        position = max(json.find(b'"', found.end()), found.end())
        if position - found.end() >= _LEAST_BASE64 and not json[found.end() : position].translate(
            None, _BASE64
        ):
            skipped += position - found.end()
    return len(json) - skipped


def parse_body(body: bytearray) -> Json:
    """May take long: call it on a thread."""
    if len(body) > MAX_BODY_BYTES and text_bytes(body, MAX_BODY_BYTES) > MAX_BODY_BYTES:
        raise BodyTooLarge(
            f"Besides images, the request's body is over {format_size(MAX_BODY_BYTES)}: send less"
        )
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise BodyTooLarge(f"The request's body has over {MAX_BRACKETS} opening brackets: send less")
    try:
        with _pacing.turn():
            fields = parse_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object")
    return fields
