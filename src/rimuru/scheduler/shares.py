"""Fair shares: whose request runs next, and whose gives way."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from rimuru.memory.levels import require
from rimuru.sampling import SamplingParams

MAX_PASSES = 16  # of a key's oldest request, by more urgent ones
MAX_CLAIMS = 8  # in one step
_MAX_TURNS = 4  # an agent sends side requests, such as for a title
_KEY_LEVEL = 1  # whose children are priorities, and not equals


@dataclass(slots=True, eq=False, repr=False)
class Share:
    """The requests under one node of the tree, each known by its arrival. The lists are ascending."""

    name: str | int = ""
    level: int = 0
    children: "dict[str | int, Share]" = field(default_factory=dict)
    waiting: list[int] = field(default_factory=list)
    running: list[int] = field(default_factory=list)
    pages: int = 0  # that the running ones list
    members: int = 0  # paused ones too
    passes: int = 0  # a key's admissions since that of its oldest


class Shares:
    """A tree of keys, then priorities, users and batches. With one leaf, its order is that of arrival.

    A share's load is the larger of its parts of the pool and of a step's rows. Among siblings, the least
    loaded goes next, and of those the oldest. Nobody starves: a share that is passed over drains to no load.
    """

    def __init__(self, max_pages: int, max_running: int) -> None:
        self._max_pages, self._max_running = max_pages, max_running
        self.root = Share()
        self._paths: dict[int, tuple[Share, ...]] = {}  # by arrival: the shares from the root to its leaf

    def join(self, arrival: int, params: SamplingParams) -> None:
        key, user, batch = params.origin
        path = [share := self.root]
        for name in (key, params.priority, user, batch):
            if name not in share.children:
                share.children[name] = Share(name, share.level + 1)
            path.append(share := share.children[name])
            share.members += 1
        self._paths[arrival] = tuple(path)

    def leave(self, arrival: int) -> None:
        for parent, share in pairwise(self._paths.pop(arrival)):
            share.members -= 1
            if not share.members:
                del parent.children[share.name]

    def enqueue(self, arrival: int) -> None:
        for share in self._paths[arrival]:
            insort(share.waiting, arrival)

    def dequeue(self, arrival: int) -> None:
        for share in self._paths[arrival]:
            del share.waiting[bisect_left(share.waiting, arrival)]

    def start(self, arrival: int, pages: int) -> None:
        """For one that has left the queue."""
        key = self._paths[arrival][_KEY_LEVEL]
        key.passes = key.passes + 1 if key.waiting and key.waiting[0] < arrival else 0
        for share in self._paths[arrival]:
            insort(share.running, arrival)
            share.pages += pages

    def stop(self, arrival: int, pages: int) -> None:
        for share in self._paths[arrival]:
            del share.running[bisect_left(share.running, arrival)]
            share.pages -= pages

    def grow(self, arrivals: list[int]) -> None:
        """By a page each."""
        paths = self._paths
        if self._is_chain():
            for share in paths[arrivals[0]]:
                share.pages += len(arrivals)
            return
        for arrival in arrivals:
            for share in paths[arrival]:
                share.pages += 1

    def is_turn(self, arrival: int) -> bool:
        """Whether its share has as few requests as a conversation does."""
        return self._paths[arrival][-1].members <= _MAX_TURNS

    def pages_of(self, key: str) -> int:
        return self.root.children[key].pages if key in self.root.children else 0

    def busiest_key(self) -> str:
        return str(max(self.root.children.values(), key=_by_pages, default=self.root).name)

    def next(self, share: Share | None = None) -> int:
        """The waiting request whose turn it is."""
        share = share or self.root
        while share.children:
            oldest = self._paths[share.waiting[0]][share.level + 1]
            if len(oldest.waiting) == len(share.waiting):
                share = oldest
            elif share.level == _KEY_LEVEL:
                if share.passes >= MAX_PASSES:
                    break
                share = share.children[min(int(each.name) for each in _queueing(share))]
            else:
                share = min(_queueing(share), key=self._turn) if oldest.running else oldest
        return share.waiting[0]

    def claimants(self) -> Iterator[int]:
        """Each key's next request, if at some level a sibling of its share has a greater load."""
        if not self.root.waiting or self._is_chain():
            return
        for key in sorted(_queueing(self.root), key=self._turn)[:MAX_CLAIMS]:
            arrival = self.next(key)
            if any(max(map(self._load, peers)) > self._load(own) for own, peers in self._peers(arrival)):
                yield arrival

    def victim(self, share: Share | None = None) -> int:
        """The running request that gives way. It is the oldest of all only if no other runs.

        A share's last request goes only once no sibling has two.
        """
        start = share = share or self.root
        while children := [child for child in share.children.values() if child.running]:
            if share.level == _KEY_LEVEL:
                share = max(children, key=lambda child: int(child.name))
            elif several := [child for child in children if len(child.running) > 1]:
                share = max(several, key=self._load)
            else:
                break
        return (start if share.running[-1] == self.root.running[0] else share).running[-1]

    def victim_for_row(self, arrival: int) -> int | None:
        """Of a share that runs twice as many as this request's then would, so the two never swap back."""
        for own, peers in self._peers(arrival):
            if len((rival := max(peers, key=_by_rows)).running) >= 2 * (len(own.running) + 1):
                return self.victim(rival)
        return None

    def victim_for_pages(self, arrival: int, pages: int, pages_of: Callable[[int], int]) -> int | None:
        """Likewise, of a share that would still hold more than this request's."""
        if 2 * pages > self._max_pages:
            return None
        for own, peers in self._peers(arrival):
            rival = max(peers, key=_by_pages)
            if len(rival.running) > 1:
                victim = self.victim(rival)
                if rival.pages - pages_of(victim) >= 2 * own.pages + pages:
                    return victim
        return None

    def check(self, waiting: list[int], running: dict[int, int]) -> None:
        """`running` has the pages of each, oldest first."""
        members: dict[Share, set[int]] = {self.root: set()}
        for arrival, path in self._paths.items():
            for share in path:
                members.setdefault(share, set()).add(arrival)
        for share, own in members.items():
            require(share.waiting == [each for each in waiting if each in own], "a share knows who waits")
            require(share.running == [each for each in running if each in own], "and who runs")
            require(share.pages == sum(map(running.__getitem__, share.running)), "and their pages")
            counts = [(child.members, len(members.get(child, ()))) for child in share.children.values()]
            require(all(0 < kept == found for kept, found in counts), "a share lasts as long as its requests")

    def _is_chain(self) -> bool:
        share = self.root
        while len(share.children) == 1:
            (share,) = share.children.values()
        return not share.children

    def _peers(self, arrival: int) -> Iterator[tuple[Share, Iterable[Share]]]:
        """From the key down: the request's share, and its siblings but for the more urgent ones."""
        for parent, own in pairwise(self._paths[arrival]):
            if len(parent.children) == 1:
                continue
            peers: Iterable[Share] = parent.children.values()
            if parent.level == _KEY_LEVEL:
                peers = [each for each in peers if int(each.name) >= int(own.name)]
            yield own, peers

    def _load(self, share: Share) -> int:
        return max(share.pages * self._max_running, len(share.running) * self._max_pages)

    def _turn(self, share: Share) -> tuple[int, int]:
        return self._load(share), share.waiting[0]


_by_pages = attrgetter("pages")


def _by_rows(share: Share) -> int:
    return len(share.running)


def _queueing(share: Share) -> list[Share]:
    return [child for child in share.children.values() if child.waiting]
