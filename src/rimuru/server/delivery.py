"""Runs a generation for as long as its client is there, and sends what it produces."""

import asyncio
from contextlib import AbstractContextManager

from fastapi import Response
from starlette.types import Receive, Scope, Send

from rimuru.errors import RimuruError
from rimuru.server.generation import Generation
from rimuru.server.protocols.writer import Writer
from rimuru.text.reply import Piece

KEEP_ALIVE_SECONDS = 10.0

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx gathers the chunks
}


class Delivery(Response):
    def __init__(self, running: AbstractContextManager[None], writer: Writer, stream: bool) -> None:
        super().__init__()
        self._running = running
        self._writer = writer
        self._generation = writer.generation
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running:
            answer = asyncio.create_task(self._send_chunks(send) if self._stream else self._send_whole(send))
            leaving = asyncio.create_task(_disconnection(receive))
            try:
                await asyncio.wait((answer, leaving), return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    answer.result()
            finally:
                answer.cancel()
                leaving.cancel()

    async def _send_whole(self, send: Send) -> None:
        replies: list[list[Piece]] = [[] for _ in range(self._generation.size)]
        while not self._generation.is_over:
            for index, piece in await self._generation.take():
                replies[index].append(piece)
        # With logprobs, a long reply takes long enough to write that streams would notice.
        body = await asyncio.to_thread(self._writer.whole, replies)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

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
                if generation.prompt_logprobs:
                    body += await asyncio.to_thread(self._chunks, pieces)
                else:
                    body += self._chunks(pieces)
                if generation.is_over:
                    body += writer.ending()
                    break
                if body or silence.is_long():
                    body = body or writer.keep_alive()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    silence.restart()
                try:
                    body, pieces = b"", await generation.take()
                except RimuruError as error:
                    body = writer.failure(error)
                    break
            await send({"type": "http.response.body", "body": body})
        finally:
            silence.cancel()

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


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
