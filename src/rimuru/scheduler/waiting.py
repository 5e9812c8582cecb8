"""Requests that hold no pages, and the order in which they are admitted."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from rimuru.scheduler.request import Request
from rimuru.scheduler.shares import Shares

# Overtakers get one part in this many: of a pass, and of the length of the waiting request that they pass.
OVERTAKING_SHARE = 4

by_age = attrgetter("arrival")
_by_length = attrgetter("remainder", "arrival")
_by_size = attrgetter("num_tokens", "arrival")


class WaitingQueue:
    """Kept sorted by turn, by length and by size, so that no step scans it.

    A request's length counts only the tokens that are not cached. Its size counts all, as its memory does.
    """

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self.by_arrival: dict[int, Request] = {}
        self.tokens = 0  # their lengths together
        self._shortest_first: list[Request] = []
        self._smallest_first: list[Request] = []

    def __len__(self) -> int:
        return len(self.by_arrival)

    def __iter__(self) -> Iterator[Request]:
        """The oldest first."""
        return map(self.by_arrival.__getitem__, self._shares.root.waiting)

    @property
    def head(self) -> Request:
        """The request whose turn it is. Among those of one share, that is the oldest."""
        return self.by_arrival[self._shares.next()]

    def push(self, request: Request, remainder: int) -> None:
        request.remainder = remainder
        self.tokens += remainder
        self.by_arrival[request.arrival] = request
        self._shares.enqueue(request.arrival)
        insort(self._shortest_first, request, key=_by_length)
        insort(self._smallest_first, request, key=_by_size)

    def remove(self, request: Request) -> None:
        del self.by_arrival[request.arrival]
        self.tokens -= request.remainder
        self._shares.dequeue(request.arrival)
        del self._shortest_first[bisect_left(self._shortest_first, _by_length(request), key=_by_length)]
        del self._smallest_first[bisect_left(self._smallest_first, _by_size(request), key=_by_size)]

    def admit(self, request: Request) -> None:
        if request is not (head := self.head):
            head.overtaken += request.remainder
        self.remove(request)

    def overtaker(self, max_tokens: int) -> Request | None:
        """A request of at most `max_tokens` that may go next: the shortest, or else the head.

        The head is passed only so often, or short requests could keep memory from it for ever.
        """
        if not self.by_arrival or (shortest := self._shortest_first[0]).remainder > max_tokens:
            return None
        head = self.head
        may_pass = head.overtaken + shortest.remainder <= head.remainder // OVERTAKING_SHARE
        request = shortest if may_pass else head
        return request if request.remainder <= max_tokens else None

    def backfill(self, running: list[Request]) -> Request | None:
        """The smallest request, if it may use memory that is too little for another. `running` is by age.

        Those that run ahead of the head hold only a share of its size at a time. And they stop coming once
        no older request runs, so it never waits for them alone for long.
        """
        head, smallest = self.head, self._smallest_first[0]
        most = head.num_tokens // OVERTAKING_SHARE
        if smallest.arrival < head.arrival or smallest.num_tokens > most:
            return None
        older = bisect_left(running, head.arrival, key=by_age)
        ahead = sum(request.num_tokens for request in (smallest, *running[older:]))
        return smallest if older and ahead <= most else None
