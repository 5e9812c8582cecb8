"""The one way in for a request with a body: room is checked before parsing, and work ends with its client."""

import asyncio
import hashlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rimuru.errors import RequestError
from rimuru.sampling import Origin
from rimuru.server.body import MAX_BODY_BYTES, body_parts, parse_body
from rimuru.server.errors import QueueFull
from rimuru.server.room import Room
from rimuru.text.fields import Json
from rimuru.utils.units import GIB, KIB, MIB, format_size

MAX_HELD_BYTES = GIB  # by the bodies and prompts of all open requests
# Threads, by the most bytes that a job may have. Parsing takes many times a body's size in RAM, so large
# bodies go one by one, and a small one never waits behind them.
_THREADS = {128 * KIB: 4, MIB: 2, MAX_BODY_BYTES: 1}
_IMAGES, _IMAGE_THREADS = 0, 8  # a small body may name a slow host or a huge image, so these go apart
MAX_PLAIN_REPLIES = 16  # a request for more is a batch, with a share of the engine to itself

_Result = TypeVar("_Result")


class _HasImages(Exception):
    """Its request is prepared again, on one of the threads for images."""


class Admission:
    """What all tickets draw on."""

    def __init__(self, capacity: int) -> None:
        self.places = Room(capacity)  # for replies in the engine and requests being prepared, together
        self.ram = Room(MAX_HELD_BYTES)
        self.lock = threading.RLock()  # over both
        self.numbers = itertools.count(1)
        self.most_body_bytes = MAX_BODY_BYTES  # more, once a model that reads images has loaded
        pools = {**_THREADS, _IMAGES: _IMAGE_THREADS}
        self._pools = {most: ThreadPoolExecutor(threads) for most, threads in pools.items()}
        self._turns: WeakValueDictionary[tuple[str, int], asyncio.Semaphore] = WeakValueDictionary()

    async def work(self, key: str, size: int | None, job: Callable[[], _Result]) -> _Result:
        """Runs a job on `size` bytes off the event loop. If it is cancelled in the queue, it never starts.

        Without a size it reads images. A key has few jobs in the threads' own queue, so another key's does
        not wait for its thousands.
        """
        most = _IMAGES if size is None else next((most for most in _THREADS if size <= most), MAX_BODY_BYTES)
        jobs = _IMAGE_THREADS // 2 if size is None else 2 * _THREADS[most]  # one with images may take minutes
        async with self._turns.setdefault((key, most), asyncio.Semaphore(jobs)):
            return await asyncio.get_running_loop().run_in_executor(self._pools[most], job)


class Ticket(Response):
    """One request, from the first byte of its body to the last of its answer.

    `prepare` gets the body's fields on a thread, and returns the answer. Requests that are not parsed yet, or
    that generate nothing, count together as one more user of their key.
    """

    def __init__(
        self, admission: Admission, prepare: Callable[[Json, "Ticket"], Response], generates: bool = False
    ) -> None:
        super().__init__()
        self._admission, self._prepare, self._generates = admission, prepare, generates
        self._key, self._number = "", next(admission.numbers)
        self._user: str | None = None
        self._body = bytearray()
        self._places = self._held_bytes = 0
        self._fields: Json = {}  # of the body, until the request is prepared
        self._is_over = self._reads_images = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._key = scope.get("state", {}).get("owner", "")
        try:
            self.check_room(1)
            async for part in body_parts(Request(scope, receive), self._admission.most_body_bytes):
                self.hold(2 * len(part))  # its text outlives it, in the prompt and the request's fields
                self._body += part
            answer = asyncio.create_task(self._answer(scope, receive, send))
            leaving = asyncio.create_task(_disconnection(receive))
            leaving.add_done_callback(lambda _: answer.cancel())
            try:
                await asyncio.wait([answer])
            finally:
                leaving.cancel()
            if not answer.cancelled():
                answer.result()
        finally:
            self._is_over, self._body = True, bytearray()
            with self._admission.lock:
                self._add(-self._places, -self._held_bytes)

    def check_room(self, replies: int) -> None:
        """For any thread. A long job calls it between its parts, to stop once it could not be served."""
        capacity = self._admission.places.limit
        if self._is_over:
            raise ClientDisconnect
        if replies > capacity:
            raise RequestError(
                f"The request asks for {replies} replies, and the server holds at most {capacity}: "
                "ask for fewer, or raise --max-queued-requests",
                param="n",
            )
        with self._admission.lock:
            if not self._admission.places.has(self._path, replies - self._places):
                raise QueueFull(f"The server holds its limit of {capacity} requests: try again shortly")

    def check_images(self) -> None:
        """`prepare` calls it before it reads any, and must be able to start again from there."""
        if not self._reads_images:
            raise _HasImages
        self.check_room(1)

    def enter(self, replies: int) -> Origin:
        """Takes a place for each reply, and says whose they are."""
        self.check_room(replies)
        self._add(places=replies - self._places)
        return Origin(self._key, self._user or "", self._number if replies > MAX_PLAIN_REPLIES else 0)

    def end_reply(self) -> None:
        if self._places:
            self._add(places=-1)

    def hold(self, size: int, may_refuse: bool = True) -> None:
        """Counts bytes of RAM until the request ends."""
        with self._admission.lock:
            if may_refuse and not self._admission.ram.has(self._path, size):
                limit = format_size(self._admission.ram.limit)
                raise QueueFull(f"Open requests hold the server's limit of {limit}: try again shortly")
            self._add(size=size)

    async def work(self, size: int, job: Callable[[], _Result]) -> _Result:
        return await self._admission.work(self._key, size, job)

    @property
    def _path(self) -> tuple[str, str | None, int]:
        return self._key, self._user, self._number

    def _add(self, places: int = 0, size: int = 0) -> None:
        with self._admission.lock:
            self._places += places
            self._held_bytes += size
            self._admission.places.add(self._path, places)
            self._admission.ram.add(self._path, size)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The place is taken only once the body is whole, so that a client who stalls holds none."""
        self.enter(1)
        try:
            response = await self.work(len(self._body), self._parse_and_prepare)
        except _HasImages:
            self._reads_images = True
            response = await self._admission.work(self._key, None, lambda: self._prepare(self._fields, self))
        self._fields = {}
        if not self._generates:
            self.end_reply()
        await response(scope, receive, send)

    def _parse_and_prepare(self) -> Response:
        self._fields, self._body = parse_body(self._body), bytearray()
        if self._generates:
            self._move_to(_user_of(self._fields))
        self.check_room(1)
        return self._prepare(self._fields, self)

    def _move_to(self, user: str) -> None:
        with self._admission.lock:
            places, size = self._places, self._held_bytes
            self._add(-places, -size)
            self._user = user
            self._add(places, size)


def _user_of(fields: Json) -> str:
    """By OpenAI's two names for it or by Anthropic's. It may be long, and is sent on with every choice."""
    metadata = fields.get("metadata")
    user = fields.get("user") or fields.get("safety_identifier")
    user = user or (isinstance(metadata, dict) and metadata.get("user_id"))
    return hashlib.blake2b(str(user).encode(errors="replace"), digest_size=8).hexdigest() if user else ""


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
