"""Sends prompts to the engine, and hands each token to the HTTP request that waits for it."""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from rimuru.engine.ipc.process import EngineProcess
from rimuru.engine.ipc.wire import Abort, Add, Command, Peek
from rimuru.errors import EngineError, RequestError, RimuruError
from rimuru.records import MODEL_FAULT, EngineStats, Refused, TokenEvent
from rimuru.server.errors import QueueFull, Unavailable
from rimuru.server.generation import Generation
from rimuru.server.metrics import Metrics, Progress
from rimuru.server.watchdog import Watchdog

logger = logging.getLogger(__name__)


class _Choice(NamedTuple):
    generation: Generation
    position: int
    progress: Progress


class Dispatcher:
    def __init__(self, engine: EngineProcess, metrics: Metrics, capacity: int, watchdog: Watchdog) -> None:
        self._engine = engine
        self._watchdog = watchdog
        self._capacity = capacity
        self._metrics = metrics
        self._ids = map(str, itertools.count())
        self._open: dict[str, _Choice] = {}
        self._closed_by: RimuruError | None = None

    def check_open(self) -> None:
        if self._closed_by is not None:
            raise Unavailable(str(self._closed_by))

    def check_progress(self) -> None:
        """Also asks an idle engine for a sign of life, so that a later check finds one that hung."""
        if not self._watchdog.is_waiting:
            self._send(Abort(""))  # of no request: it brings only the figures that follow every command
        self._watchdog.check()

    def check_room(self, size: int = 1) -> None:
        if size > self._capacity:
            raise RequestError(
                f"The request asks for {size} replies, and the server holds at most {self._capacity}: "
                "ask for fewer, or raise --max-queued-requests",
                param="n",
            )
        if len(self._open) + size > self._capacity:
            raise QueueFull(f"The server holds its limit of {self._capacity} requests: try again shortly")

    @contextmanager
    def run_for(self, generation: Generation, arrived: float) -> Iterator[None]:
        """Whatever has not finished when the block ends is aborted."""
        self.check_open()
        self.check_room(generation.size)
        params = generation.params
        ids: list[str] = []
        try:
            for prompt in generation.prompts:
                for choice, progress in enumerate(Progress.of_choices(len(prompt.tokens), arrived, params.n)):
                    request_id = next(self._ids)
                    self._open[request_id] = _Choice(generation, len(ids), progress)
                    ids.append(request_id)
                    self._send(Add(request_id, prompt.tokens, params.for_choice(choice)))
            yield
        finally:
            for request_id in ids:
                if self._open.pop(request_id, None):
                    self._send(Abort(request_id))

    def peek(self) -> None:
        self._send(Peek())

    async def run(self) -> NoReturn:
        """Raises the error that ends the engine."""
        while True:
            update = await self._engine.update()
            if isinstance(update, list):
                self._deliver(update)
            elif isinstance(update, Refused):
                self._watchdog.note_progress(is_done=False)
                if choice := self._open.pop(update.request_id, None):
                    choice.generation.fail(
                        EngineError(update.message)
                        if update.code == MODEL_FAULT
                        else RequestError(update.message, update.param, update.code)
                    )
            else:
                self._note(update)

    def close(self, error: RimuruError) -> None:
        """Fails the open requests and refuses new ones. The first cause stands."""
        self._closed_by = self._closed_by or error
        for choice in self._open.values():
            choice.generation.fail(type(error)(str(error)))  # a shared error would gather every traceback
        self._open.clear()

    def _send(self, command: Command) -> None:
        self._watchdog.expect()
        self._engine.send(command)

    def _note(self, stats: EngineStats) -> None:
        is_idle = not (stats.running or stats.waiting)
        if is_idle or stats.steps != self._metrics.feed.stats.steps:
            self._watchdog.note_progress(is_done=is_idle and not self._open)
        self._metrics.feed.update(stats)

    def _deliver(self, events: list[TokenEvent]) -> None:
        now = time.monotonic()
        for event in events:
            choice = self._open.get(event.request_id)
            if choice is None:  # its abort is still on the way
                continue
            try:
                piece = choice.generation.put(choice.position, event)
            except Exception:  # it would end the loop that every other request depends on
                logger.exception("A reply could not be read")
                choice.generation.fail(EngineError("The reply could not be read: the log has the cause"))
                del self._open[event.request_id]
                self._send(Abort(event.request_id))
                continue
            self._metrics.count_token(choice.progress, event, now)
            if piece.finish_reason is not None:
                self._metrics.count_finish(choice.progress, piece.finish_reason)
                del self._open[event.request_id]
                if event.finish_reason is None:
                    self._send(Abort(event.request_id))
