"""Keeps slow grammars off the step loop: their requests sit out steps while a thread makes their masks."""

import itertools
import os
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rimuru.engine.sample.logits_processors import LogitChanges, LogitsProcessor
from rimuru.speculative import MAX_DRAFTS

# What the masks of all requests together may add to a step.
_STEP_SHARE, _LEAST_SECONDS = 1 / 4, 0.0005
_NICENESS = 10


def _give_way() -> None:
    """A step's threads wait for each other, so a thread that takes one's core holds up all of them."""
    if sys.platform == "linux":  # elsewhere the whole process would give way
        os.nice(_NICENESS)


class Pacer:
    """Holds the `LogitsProcessor` of each request that has one. Use it from one thread."""

    def __init__(self) -> None:
        self.processors: dict[str, LogitsProcessor] = {}
        self._sampling: set[str] = set()  # their next tokens are on the way
        self._lagging: set[str] = set()
        self._accepting: dict[str, Future[None]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar", initializer=_give_way)

    def failures(self) -> list[tuple[str, BaseException]]:
        """Of the masks that the thread has finished since the last call."""
        done = [key for key, future in self._accepting.items() if future.done()]
        return [(key, error) for key in done if (error := self._accepting.pop(key).exception())]

    def lagging(self, step_seconds: float, running: int) -> set[str]:
        """The requests to leave out of the step that is about to be planned."""
        self._lagging = set(self._accepting)
        if running > 1:
            costs = sorted((processor.seconds, key) for key, processor in self.processors.items())
            totals = itertools.accumulate(seconds for seconds, _ in costs)
            allowance = max(_STEP_SHARE * step_seconds, _LEAST_SECONDS)
            slow = (key for (_, key), total in zip(costs, totals, strict=True) if total > allowance)
            self._lagging |= self._sampling.intersection(slow)
        return self._lagging

    def undrafted(self, step_seconds: float) -> set[str]:
        """Those whose masks are too slow to be made for drafts as well."""
        most = max(_STEP_SHARE * step_seconds, _LEAST_SECONDS) / MAX_DRAFTS
        timed = {key: each.seconds for key, each in self.processors.items() if each.seconds}
        return {key for key, seconds in timed.items() if seconds * len(timed) > most}

    def wait(self, seconds: float, running: int) -> None:
        """Returns at once if some request could run."""
        if len(self._accepting) >= running > 0:
            wait(self._accepting.values(), seconds, FIRST_COMPLETED)

    def changes(self, request_id: str) -> LogitChanges | None:
        if request_id not in self.processors:
            return None
        if request_id in self._accepting:  # it was preempted, and has come back as a prompt
            wait([self._accepting[request_id]])
        self._sampling.add(request_id)
        return self.processors[request_id].changes

    def accept(self, request_id: str, token: int) -> None:
        """Raises `RequestError` if the reply can go no further."""
        self._sampling.discard(request_id)
        if earlier := self._accepting.pop(request_id, None):
            earlier.result()
        if request_id in self._lagging:
            self._accepting[request_id] = self._thread.submit(self.processors[request_id].accept, token)
        else:
            self.processors[request_id].accept(token)

    def start_over(self) -> None:
        """The tokens that were on the way will not come."""
        self._sampling.clear()

    def forget(self, request_id: str) -> None:
        self.processors.pop(request_id, None)
        self._sampling.discard(request_id)
        if accepting := self._accepting.pop(request_id, None):
            accepting.cancel()
