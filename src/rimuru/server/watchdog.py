"""Tells a hung engine from a busy one, by its steps and not by its tokens."""

import asyncio
import logging
from typing import NoReturn

from rimuru.errors import EngineError
from rimuru.server.errors import Unavailable

logger = logging.getLogger(__name__)

GIVE_UP_AFTER = 10  # time-outs. A step that is merely slow costs the health check, and no request
_TICKS = 10  # in one time-out


class Watchdog:
    """It counts its own ticks, so that time for which the whole server was paused does not count."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._ticks: int | None = None  # since the last progress; None while the engine owes nothing

    @property
    def is_waiting(self) -> bool:
        return self._ticks is not None

    def expect(self) -> None:
        """The engine has been given something to do."""
        self._ticks = self._ticks or 0

    def note_progress(self, is_done: bool) -> None:
        if self._is_stalled():
            logger.info("The engine is making progress again")
        self._ticks = None if is_done else 0

    def check(self) -> None:
        if self._is_stalled():
            raise Unavailable(f"The engine has finished no step for over {self._timeout:g} s")

    async def run(self) -> NoReturn:
        """Raises once the engine is given up."""
        limit = GIVE_UP_AFTER * self._timeout
        while True:
            await asyncio.sleep(self._timeout / _TICKS)
            if self._ticks is None:
                continue
            self._ticks += 1
            if self._ticks == _TICKS + 1:
                logger.warning("The engine has finished no step for %g s: /health gives 503", self._timeout)
            if self._ticks > GIVE_UP_AFTER * _TICKS:
                raise EngineError(
                    f"The engine hung, and finished no step for {limit:g} s: check the GPU and the kernel's "
                    "log. If a step really takes that long here, raise --health-timeout"
                )

    def _is_stalled(self) -> bool:
        return self._ticks is not None and self._ticks > _TICKS
