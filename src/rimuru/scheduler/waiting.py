"""Requests that hold no pages, and the order in which they are admitted."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from rimuru.scheduler.request import Request

# Overtakers get one part in this many: of a pass, and of the length of the waiting request that they pass.
OVERTAKING_SHARE = 4

by_age = attrgetter("arrival")
_by_length = attrgetter("remainder", "arrival")


class WaitingQueue:
    """Kept sorted both ways, so that no step scans it. A length counts only tokens that are not cached."""

    def __init__(self) -> None:
        self._oldest_first: list[Request] = []
        self._shortest_first: list[Request] = []

    def __len__(self) -> int:
        return len(self._oldest_first)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._oldest_first)

    @property
    def oldest(self) -> Request:
        return self._oldest_first[0]

    def push(self, request: Request, remainder: int) -> None:
        request.remainder = remainder
        insort(self._oldest_first, request, key=by_age)
        insort(self._shortest_first, request, key=_by_length)

    def remove(self, request: Request) -> None:
        del self._oldest_first[bisect_left(self._oldest_first, request.arrival, key=by_age)]
        del self._shortest_first[bisect_left(self._shortest_first, _by_length(request), key=_by_length)]

    def admit(self, request: Request) -> None:
        if request is not self.oldest:
            self.oldest.overtaken += request.remainder
        self.remove(request)

    def overtaker(self, max_tokens: int) -> Request | None:
        """A request of at most `max_tokens` that may go next: the shortest, or else the oldest.

        The oldest is passed only so often, or short requests could keep memory from it for ever.
        """
        if not self._oldest_first:
            return None
        oldest, shortest = self.oldest, self._shortest_first[0]
        may_pass = oldest.overtaken + shortest.remainder <= oldest.remainder // OVERTAKING_SHARE
        request = shortest if may_pass else oldest
        return request if request.remainder <= max_tokens else None
