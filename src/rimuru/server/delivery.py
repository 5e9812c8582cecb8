"""Runs a generation, and sends what it produces as fast as the client takes it."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from rimuru.errors import RequestError, RimuruError
from rimuru.server.admission import Ticket
from rimuru.server.generation import Generation
from rimuru.server.protocols.writer import Writer
from rimuru.text.reply import Piece

KEEP_ALIVE_SECONDS = 10.0
MAX_WHOLE_VALUES = 1 << 20  # tokens and logprobs in a reply that is not streamed
_VALUE_BYTES = 100  # about what one of those takes in JSON
_SEND_BYTES = 1 << 18  # at once, since each layer below copies them

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx gathers the chunks
}


class Delivery(Response):
    """Its ticket cancels it if the client leaves."""

    def __init__(
        self, ticket: Ticket, running: AbstractContextManager[None], writer: Writer, stream: bool
    ) -> None:
        super().__init__()
        self._ticket = ticket
        self._running = running
        self._writer = writer
        self._generation = writer.generation
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._generation.params.origin = self._ticket.enter(self._generation.size)
        self._generation.on_reply_end = self._ticket.end_reply
        self._ticket.hold(self._generation.prompt_bytes())
        with self._running:
            await (self._send_chunks(send) if self._stream else self._send_whole(send))

    async def _send_whole(self, send: Send) -> None:
        body = await self._whole()
        self._generation.backlog = 0
        self._ticket.hold(len(body), may_refuse=False)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(body), _SEND_BYTES):
            end = start + _SEND_BYTES
            await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def _whole(self) -> bytes:
        generation = self._generation
        replies: list[list[Piece]] = [[] for _ in range(generation.size)]
        while not generation.is_over:
            for index, piece in await generation.take():
                replies[index].append(piece)
            if generation.backlog > MAX_WHOLE_VALUES:
                raise RequestError(
                    f"The reply has outgrown {MAX_WHOLE_VALUES} tokens and logprobs, the limit for one that "
                    "is sent whole: stream it, or ask for fewer tokens, choices or alternatives",
                    param="stream",
                )
        size = _VALUE_BYTES * (generation.backlog + generation.num_prompt_logprobs)
        return await self._ticket.work(size, partial(self._writer.whole, replies))

    async def _send_chunks(self, send: Send) -> None:
        """The status waits for the first token or keep-alive, so that an error before it gets its own."""
        generation, writer = self._generation, self._writer
        silence = _Silence(generation)
        try:
            pieces = await generation.take()
            headers = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            body = writer.beginning()
            while True:
                body += await self._encode(partial(self._chunks, pieces))
                generation.note_sent(len(pieces))
                if generation.is_over:
                    body += await self._encode(writer.ending)
                    break
                if body or silence.is_long():
                    body = body or writer.keep_alive()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    silence.restart()
                if generation.backlog:
                    await asyncio.sleep(0)  # neither `send` nor `take` need let others run
                try:
                    body, pieces = b"", await generation.take()
                except RimuruError as error:
                    body = writer.failure(error)
                    break
            await send({"type": "http.response.body", "body": body})
        finally:
            silence.cancel()
            writer.leave()

    async def _encode(self, encode: Callable[[], bytes]) -> bytes:
        """One event may hold the logprobs of a whole prompt or reply, which would stall every stream."""
        has_logprobs = self._generation.params.logprobs is not None or self._generation.prompt_logprobs
        return await asyncio.to_thread(encode) if has_logprobs else encode()

    def _chunks(self, pieces: list[tuple[int, Piece]]) -> bytes:
        return b"".join([self._writer.chunk(index, piece) for index, piece in pieces])


class _Silence:
    """Wakes a stream that has sent nothing for long. Its timer is not set anew for every token."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._loop = asyncio.get_running_loop()
        self.restart()
        self._timer = self._loop.call_at(self._due, self._check)

    def restart(self) -> None:
        self._due = self._loop.time() + KEEP_ALIVE_SECONDS

    def is_long(self) -> bool:
        return self._loop.time() >= self._due

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if self.is_long():
            self._generation.wake()
            self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._check)
        else:
            self._timer = self._loop.call_at(self._due, self._check)
