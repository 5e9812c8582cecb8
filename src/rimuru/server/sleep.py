"""When the engine sleeps and wakes, and what becomes of requests meanwhile."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from rimuru.engine.ipc.wire import Sleep, SleepOutcome, WakeUp
from rimuru.errors import RimuruError
from rimuru.server.errors import Unavailable

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.5


class SleepControl:
    """A sleep that was asked for lasts until waking is. One that came of idleness ends with the next request.

    The engine takes orders and requests in the order in which they were sent, and answers each order.
    """

    def __init__(
        self,
        send: Callable[[Sleep | WakeUp], None],
        count_open: Callable[[], int],
        end_open: Callable[[RimuruError], None],
    ) -> None:
        self._send, self._count_open, self._end_open = send, count_open, end_open
        self.is_asleep = False  # as the engine last said
        self.refuses_requests = False
        self._will_sleep = False  # once it has carried out the orders that it has
        self._sleep_was_asked_last = False
        self._unanswered: deque[asyncio.Future[str | None]] = deque()  # each gets the problem, if any
        self._last_used = time.monotonic()
        self._closed_by: str | None = None

    @property
    def is_changing(self) -> bool:
        return bool(self._unanswered)

    def admit(self) -> None:
        """Comes before a request is sent to the engine."""
        if self.refuses_requests:
            raise Unavailable("The model has been put to sleep, and takes no requests until POST /wake_up")
        self._last_used = time.monotonic()
        if self._will_sleep:
            self._order(WakeUp())

    async def sleep(self, level: int, mode: str) -> None:
        """Open requests first end ("wait"), are ended ("abort"), or go on after waking ("keep")."""
        self.refuses_requests = self._sleep_was_asked_last = True
        if mode == "abort":
            self._end_open(Unavailable("The model was put to sleep before this reply had ended"))
        while mode == "wait" and self._count_open() and not self._will_sleep:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._sleep_was_asked_last:
                raise Unavailable("The model stays awake: /wake_up came before its open requests had ended")
        if problem := self._closed_by or await self._order(Sleep(level)):
            self.refuses_requests = False
            raise Unavailable(problem)

    async def wake_up(self) -> None:
        self._sleep_was_asked_last = False
        if problem := await self._order(WakeUp()):
            raise Unavailable(problem)
        self.refuses_requests = self._sleep_was_asked_last

    async def sleep_when_idle(self, seconds: float) -> NoReturn:
        while True:
            await asyncio.sleep(min(seconds / 4, _IDLE_POLL_SECONDS))
            if self._count_open() or self._will_sleep or self.is_changing:
                self._last_used = time.monotonic()
            elif time.monotonic() - self._last_used >= seconds:
                self._order(Sleep(level=1))

    def note(self, outcome: SleepOutcome) -> None:
        self.is_asleep, problem = outcome
        self._last_used = time.monotonic()
        _settle(self._unanswered.popleft(), problem)
        if problem is not None:
            logger.warning("%s", problem)
        if self._unanswered:
            return
        self._will_sleep = self.is_asleep
        if problem is not None and self.is_asleep and not self.refuses_requests:
            self._end_open(Unavailable(problem))  # they were to wake it

    def close(self, error: RimuruError) -> None:
        self._closed_by = str(error)
        for answer in self._unanswered:
            _settle(answer, self._closed_by)

    def _order(self, command: Sleep | WakeUp) -> asyncio.Future[str | None]:
        self._send(command)
        self._will_sleep = isinstance(command, Sleep)
        self._unanswered.append(asyncio.get_running_loop().create_future())
        return self._unanswered[-1]


def _settle(answer: asyncio.Future[str | None], problem: str | None) -> None:
    if not answer.done():
        answer.set_result(problem)
