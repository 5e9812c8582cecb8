"""Requests that hold no pages, and the order in which they are admitted."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from rimuru.scheduler.request import Request

# Overtakers get one part in this many: of a pass, and of the length of the waiting request that they pass.
OVERTAKING_SHARE = 4

by_age = attrgetter("arrival")
_by_length = attrgetter("remainder", "arrival")
_by_size = attrgetter("num_tokens", "arrival")


class WaitingQueue:
    """Kept sorted three ways, so that no step scans it.

    A request's length counts only the tokens that are not cached. Its size counts all, as its memory does.
    """

    def __init__(self) -> None:
        self._oldest_first: list[Request] = []
        self._shortest_first: list[Request] = []
        self._smallest_first: list[Request] = []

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
        insort(self._smallest_first, request, key=_by_size)

    def remove(self, request: Request) -> None:
        del self._oldest_first[bisect_left(self._oldest_first, request.arrival, key=by_age)]
        del self._shortest_first[bisect_left(self._shortest_first, _by_length(request), key=_by_length)]
        del self._smallest_first[bisect_left(self._smallest_first, _by_size(request), key=_by_size)]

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

    def backfill(self, running: list[Request]) -> Request | None:
        """The smallest request, if it may use memory that is too little for another. `running` is by age.

        Those that run ahead of the oldest hold only a share of its size at a time. And they stop coming once
        no older request runs, so it never waits for them alone for long.
        """
        oldest, smallest = self.oldest, self._smallest_first[0]
        older = bisect_left(running, oldest.arrival, key=by_age)
        ahead = sum(request.num_tokens for request in (smallest, *running[older:]))
        return smallest if older and ahead <= oldest.num_tokens // OVERTAKING_SHARE else None
