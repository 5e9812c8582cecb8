"""Runs a generation for as long as its client is there, and sends what it produces."""

import asyncio
from contextlib import AbstractContextManager

from fastapi import Response
from starlette.types import Receive, Scope, Send

from rimuru.errors import RimuruError
from rimuru.server.dispatch import Generation
from rimuru.server.errors import describe
from rimuru.server.formats import DONE, Format, event
from rimuru.text.reply import Piece

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the chunks
]


class GenerationResponse(Response):
    def __init__(self, start: AbstractContextManager[Generation], format: Format, stream: bool) -> None:
        super().__init__()
        self._start = start
        self._format = format
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._start as generation:
            answer = asyncio.create_task(
                self._send_chunks(generation, send) if self._stream else self._send_whole(generation, send)
            )
            leaving = asyncio.create_task(_disconnection(receive))
            try:
                await asyncio.wait((answer, leaving), return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    answer.result()
            finally:
                answer.cancel()
                leaving.cancel()

    async def _send_whole(self, generation: Generation, send: Send) -> None:
        replies: list[list[Piece]] = [[] for _ in range(generation.size)]
        while not generation.is_over:
            for index, piece in await generation.take():
                replies[index].append(piece)
        # With logprobs, a long reply takes long enough to write that streams would notice.
        body = await asyncio.to_thread(self._format.whole, replies, generation.usage())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _send_chunks(self, generation: Generation, send: Send) -> None:
        """The status waits for the first token, so that an error before it gets its own."""
        pieces = await generation.take()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            body = b"".join([self._format.chunk(index, piece) for index, piece in pieces])
            if generation.is_over:
                body += self._format.ending(generation.usage())
                break
            await send({"type": "http.response.body", "body": body, "more_body": True})
            try:
                pieces = await generation.take()
            except RimuruError as error:
                body = event(describe(error)[1]) + DONE
                break
        await send({"type": "http.response.body", "body": body})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
