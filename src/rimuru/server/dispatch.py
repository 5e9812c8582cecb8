"""Sends prompts to the engine, and hands each token to the HTTP request that waits for it."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

from rimuru.engine.ipc.process import EngineProcess
from rimuru.engine.ipc.wire import Abort, Add, Command, Pause, Peek, SleepOutcome
from rimuru.errors import EngineError, RequestError, RimuruError
from rimuru.records import MODEL_FAULT, EngineStats, Refused, TokenEvent
from rimuru.server.errors import QueueFull, Unavailable
from rimuru.server.generation import Generation
from rimuru.server.metrics import Metrics, Progress
from rimuru.server.sleep import SleepControl
from rimuru.server.watchdog import Watchdog
from rimuru.utils.token_ids import packed_ids

logger = logging.getLogger(__name__)

# Backlogs count the tokens and logprobs that wait to be sent. Each takes some hundred bytes.
PAUSE_BACKLOG = 1 << 16  # of one stream
MAX_BACKLOG = 1 << 21  # of all replies together
_CHECK_EVERY = 1 << 12  # of those that arrive


class _Choice(NamedTuple):
    generation: Generation
    position: int
    progress: Progress


class _Run(NamedTuple):
    ids: list[str]
    is_streamed: bool


class Dispatcher:
    def __init__(self, engine: EngineProcess, metrics: Metrics, watchdog: Watchdog) -> None:
        self._engine = engine
        self._watchdog = watchdog
        self._metrics = metrics
        self._ids = map(str, itertools.count())
        self._open: dict[str, _Choice] = {}
        self._paused: set[str] = set()  # of those
        self._runs: dict[Generation, _Run] = {}  # also those that only wait for their client
        self._unchecked = 0
        self._closed_by: RimuruError | None = None
        self.sleep = SleepControl(self._send, self.count_open, self._end_open)

    def count_open(self) -> int:
        return len(self._open)

    def check_open(self) -> None:
        if self._closed_by is not None:
            raise Unavailable(str(self._closed_by))

    def check_progress(self) -> None:
        """Also asks an idle engine for a sign of life, so that a later check finds one that hung."""
        if not self._watchdog.is_waiting:
            self._send(Abort(""))  # of no request: it brings only the figures that follow every command
        self._watchdog.check()

    @contextmanager
    def run_for(self, generation: Generation, arrived: float, is_streamed: bool) -> Iterator[None]:
        """Whatever has not finished when the block ends is aborted."""
        self.check_open()
        self.sleep.admit()
        params = generation.params
        ids: list[str] = []
        self._runs[generation] = _Run(ids, is_streamed)
        try:
            for prompt in generation.prompts:
                tokens = packed_ids(prompt.tokens)
                for choice, progress in enumerate(Progress.of_choices(len(tokens), arrived, params.n)):
                    request_id = next(self._ids)
                    self._open[request_id] = _Choice(generation, len(ids), progress)
                    ids.append(request_id)
                    self._send(Add(request_id, tokens, params.for_choice(choice), prompt.images))
            yield
        finally:
            del self._runs[generation]
            self._abort(ids)

    def peek(self) -> None:
        self._send(Peek())

    async def run(self) -> NoReturn:
        """Raises the error that ends the engine."""
        while True:
            update = await self._engine.update()
            if isinstance(update, list):
                self._deliver(update)
                if self._unchecked >= _CHECK_EVERY:
                    self._limit_backlogs()
            elif isinstance(update, Refused):
                self._watchdog.note_progress(is_done=False)
                if choice := self._open.pop(update.request_id, None):
                    choice.generation.fail(
                        EngineError(update.message)
                        if update.code == MODEL_FAULT
                        else RequestError(update.message, update.param, update.code)
                    )
            elif isinstance(update, SleepOutcome):
                self.sleep.note(update)
            else:
                self._note(update)

    def close(self, error: RimuruError) -> None:
        """Fails the open requests and refuses new ones. The first cause stands."""
        self._closed_by = self._closed_by or error
        self.sleep.close(error)
        self._fail_open(error)
        self._open.clear()

    def _fail_open(self, error: RimuruError) -> None:
        for choice in self._open.values():
            choice.generation.fail(type(error)(str(error)))  # a shared error would gather every traceback

    def _end_open(self, error: RimuruError) -> None:
        self._fail_open(error)
        self._abort(list(self._open))

    def _send(self, command: Command) -> None:
        self._watchdog.expect()
        self._engine.send(command)

    def _abort(self, ids: list[str]) -> None:
        self._paused.difference_update(ids)
        for request_id in ids:
            if self._open.pop(request_id, None):
                self._send(Abort(request_id))

    def _pause(self, ids: list[str], paused: bool) -> None:
        for request_id in ids:
            if request_id in self._open:
                (self._paused.add if paused else self._paused.discard)(request_id)
                self._send(Pause(request_id, paused))

    def _limit_backlogs(self) -> None:
        """A stream that is far ahead of its client waits for it. Failing that, a large backlog goes."""
        self._unchecked = 0
        for generation, (ids, is_streamed) in self._runs.items():
            is_ahead = is_streamed and generation.backlog > PAUSE_BACKLOG and generation.has_pieces()
            if is_ahead and generation.resume is None:
                generation.resume = partial(self._pause, ids, False)
                self._pause(ids, True)
        unfinished = [generation for generation in self._runs if not generation.is_over]
        if unfinished and sum(generation.backlog for generation in self._runs) > MAX_BACKLOG:
            largest = _holding_most(unfinished)
            self._abort(self._runs[largest].ids)
            largest.drop(
                QueueFull(
                    f"The server holds its limit of {MAX_BACKLOG} unsent tokens and logprobs, and this "
                    "request held most: stream the reply and read it as it comes, or try again shortly"
                )
            )

    def _note(self, stats: EngineStats) -> None:
        is_idle = not (stats.running or stats.waiting)
        if stats.is_asleep:
            self._watchdog.note_progress(is_done=not self.sleep.is_changing)
        elif is_idle or stats.steps != self._metrics.feed.stats.steps:
            self._watchdog.note_progress(is_done=is_idle and self._open.keys() <= self._paused)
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
            self._unchecked += choice.generation.values_per_token
            self._metrics.count_token(choice.progress, event, now)
            if piece.finish_reason is not None:
                self._metrics.count_finish(choice.progress, piece.finish_reason)
                del self._open[event.request_id]
                if event.finish_reason is None:
                    self._send(Abort(event.request_id))


def _holding_most(generations: list[Generation]) -> Generation:
    """Of the key that holds most and of its user who does, so that none is refused for another's many."""
    held: Counter[tuple[object, ...]] = Counter()
    for each in generations:
        for level in (1, 2):
            held[each.params.origin[:level]] += each.backlog

    def rank(each: Generation) -> tuple[int, int, int]:
        return held[each.params.origin[:1]], held[each.params.origin[:2]], each.backlog

    return max(generations, key=rank)
