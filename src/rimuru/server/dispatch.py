"""Sends prompts to the engine, and hands each token to the HTTP request that waits for it."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from rimuru.engine.process import EngineProcess
from rimuru.engine.wire import Abort, Add, Refused
from rimuru.errors import RequestError, RimuruError
from rimuru.records import TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.server.errors import Unavailable
from rimuru.server.metrics import Metrics, Progress
from rimuru.text.prompts import Prompt
from rimuru.text.reply import Piece, Reply
from rimuru.text.vocabulary import Vocabulary


class Generation:
    """The replies to one HTTP request, one for each of its prompts."""

    def __init__(self, prompts: list[Prompt]) -> None:
        self.size = self._unfinished = len(prompts)
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._reply_tokens = 0
        self._cached_tokens = [0] * len(prompts)
        self._pieces: list[tuple[int, Piece]] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def is_over(self) -> bool:
        """Whether the last piece has been taken."""
        return not self._unfinished and not self._pieces

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._reply_tokens,
            "total_tokens": self._prompt_tokens + self._reply_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }

    async def take(self) -> list[tuple[int, Piece]]:
        """(index of the prompt, piece) for each token since the last call, waiting for at least one."""
        while not self._pieces:
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        pieces, self._pieces = self._pieces, []
        return pieces

    def put(self, index: int, piece: Piece, cached_tokens: int) -> None:
        self._cached_tokens[index] = cached_tokens
        self._pieces.append((index, piece))
        self._reply_tokens += 1
        self._unfinished -= piece.finish_reason is not None
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()


class _Choice(NamedTuple):
    generation: Generation
    position: int
    reply: Reply
    progress: Progress


class Dispatcher:
    def __init__(self, engine: EngineProcess, vocabulary: Vocabulary, metrics: Metrics) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._metrics = metrics
        self._ids = map(str, itertools.count())
        self._open: dict[str, _Choice] = {}
        self._closed_by: RimuruError | None = None

    def check_open(self) -> None:
        if self._closed_by is not None:
            raise Unavailable(str(self._closed_by))

    @contextmanager
    def generate(self, prompts: list[Prompt], params: SamplingParams, arrived: float) -> Iterator[Generation]:
        """Whatever has not finished when the block ends is aborted."""
        self.check_open()
        generation = Generation(prompts)
        ids = [next(self._ids) for _ in prompts]
        try:
            for index, (request_id, prompt) in enumerate(zip(ids, prompts, strict=True)):
                reply = Reply(self._vocabulary, prompt, params)
                self._open[request_id] = _Choice(
                    generation, index, reply, Progress(len(prompt.tokens), arrived)
                )
                self._engine.send(Add(request_id, prompt.tokens, params))
            yield generation
        finally:
            for request_id in ids:
                if self._open.pop(request_id, None):
                    self._engine.send(Abort(request_id))

    async def run(self) -> NoReturn:
        """Raises the error that ends the engine."""
        while True:
            update = await self._engine.update()
            if isinstance(update, list):
                self._deliver(update)
            elif isinstance(update, Refused):
                if choice := self._open.pop(update.request_id, None):
                    choice.generation.fail(RequestError(update.message, update.param, update.code))
            else:
                self._metrics.stats = update

    def close(self, error: RimuruError) -> None:
        """Fails the open requests and refuses new ones. The first cause stands."""
        self._closed_by = self._closed_by or error
        for choice in self._open.values():
            choice.generation.fail(type(error)(str(error)))  # a shared error would gather every traceback
        self._open.clear()

    def _deliver(self, events: list[TokenEvent]) -> None:
        now = time.monotonic()
        for event in events:
            choice = self._open.get(event.request_id)
            if choice is None:  # its abort is still on the way
                continue
            piece = choice.reply.add(event)
            choice.generation.put(choice.position, piece, event.cached_tokens)
            self._metrics.count_token(choice.progress, event, now)
            if piece.finish_reason is not None:
                self._metrics.count_finish(choice.progress, piece.finish_reason)
                del self._open[event.request_id]
                if event.finish_reason is None:
                    self._engine.send(Abort(event.request_id))
