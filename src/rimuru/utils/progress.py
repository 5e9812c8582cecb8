"""How far a start has come: a bar on a terminal, plain lines in any other log, and reports to the server."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

logger = logging.getLogger(__name__)

LOG_SECONDS = 10.0
_REPORT_SECONDS = 0.25


class Stage(NamedTuple):
    name: str  # it names no model or path, since /health needs no key
    done: int = 0
    total: int = 0  # 0 where it is not known

    def __str__(self) -> str:
        return f"{self.name}: {100 * self.done // self.total}%" if self.total else self.name


STARTING = Stage("Starting the engine")

stage_listeners: list[Callable[[Stage], None]] = []  # each may be called from any thread


def announce(stage: Stage) -> None:
    for listener in stage_listeners:
        listener(stage)


@contextmanager
def tracking(name: str, total: int, unit: str = "it") -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how much is done so far."""
    began = logged = reported = time.monotonic()
    announce(Stage(name, 0, total))

    def advance(done: int) -> None:
        nonlocal logged, reported
        stage, now = Stage(name, min(done, total), total), time.monotonic()
        bar.update(stage.done - bar.n)
        if now - reported >= _REPORT_SECONDS:
            reported = now
            announce(stage)
        if bar.disable and now - logged >= LOG_SECONDS:
            logged = now
            logger.info("%s after %.0f s", stage, now - began)

    with tqdm(None, name, total, unit=unit, unit_scale=unit == "B", delay=0.5, disable=None) as bar:
        yield advance
    if logged > began:
        logger.info("%s: done after %.0f s", name, time.monotonic() - began)
    announce(STARTING)
