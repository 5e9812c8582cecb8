"""The one way in for a request with a body: room is checked before parsing, and work ends with its client."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rimuru.errors import RequestError
from rimuru.server.body import MAX_BODY_BYTES, body_parts, parse_body
from rimuru.server.errors import QueueFull
from rimuru.text.fields import Json
from rimuru.utils.units import GIB, KIB, MIB, format_size

MAX_HELD_BYTES = GIB  # by the bodies and prompts of all open requests
# Threads, by the most bytes that a job may have. Parsing takes many times a body's size in RAM, so large
# bodies go one by one, and a small one never waits behind them.
_THREADS = {128 * KIB: 4, MIB: 2, MAX_BODY_BYTES: 1}

_Result = TypeVar("_Result")


class Admission:
    """What all tickets draw on. The event loop alone changes its counts."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # of replies in the engine and requests being prepared, together
        self.preparing = 0
        self.held_bytes = 0
        self._pools = {most: ThreadPoolExecutor(threads) for most, threads in _THREADS.items()}

    def work(self, size: int, job: Callable[[], _Result]) -> Awaitable[_Result]:
        """Runs a job on `size` bytes off the event loop. If it is cancelled in the queue, it never starts."""
        most = next((most for most in self._pools if size <= most), MAX_BODY_BYTES)
        return asyncio.get_running_loop().run_in_executor(self._pools[most], job)


class Ticket(Response):
    """One request, from the first byte of its body to the last of its answer.

    `prepare` gets the body's fields on a thread, and returns the answer. `in_engine` counts the replies
    that this request must find room beside.
    """

    def __init__(
        self,
        admission: Admission,
        prepare: Callable[[Json, "Ticket"], Response],
        in_engine: Callable[[], int] = lambda: 0,
    ) -> None:
        super().__init__()
        self.admission, self._prepare, self._in_engine = admission, prepare, in_engine
        self._body = bytearray()
        self._held_bytes = 0
        self._is_over = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.check_room(1, self.admission.preparing)
            async for part in body_parts(Request(scope, receive)):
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
            self.admission.held_bytes -= self._held_bytes

    def check_room(self, replies: int, preparing: int = 0) -> None:
        """For any thread. A long job calls it between its parts, to stop once it could not be served."""
        capacity = self.admission.capacity
        if self._is_over:
            raise ClientDisconnect
        if replies > capacity:
            raise RequestError(
                f"The request asks for {replies} replies, and the server holds at most {capacity}: "
                "ask for fewer, or raise --max-queued-requests",
                param="n",
            )
        if self._in_engine() + preparing + replies > capacity:
            raise QueueFull(f"The server holds its limit of {capacity} requests: try again shortly")

    def hold(self, size: int, may_refuse: bool = True) -> None:
        """Counts bytes of RAM until the request ends."""
        if may_refuse and self.admission.held_bytes + size > MAX_HELD_BYTES:
            raise QueueFull(
                f"Open requests hold the server's limit of {format_size(MAX_HELD_BYTES)}: try again shortly"
            )
        self._held_bytes += size
        self.admission.held_bytes += size

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The place is taken only once the body is whole, so that a client who stalls holds none."""
        admission = self.admission
        self.check_room(1, admission.preparing)
        admission.preparing += 1
        try:
            response = await admission.work(len(self._body), self._parse_and_prepare)
        finally:
            admission.preparing -= 1
        await response(scope, receive, send)

    def _parse_and_prepare(self) -> Response:
        fields, self._body = parse_body(self._body), bytearray()
        self.check_room(1)
        return self._prepare(fields, self)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
