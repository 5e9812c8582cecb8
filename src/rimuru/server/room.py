"""A limit that callers share, so that none is refused for what another holds."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

_OVERDRAFT = 4  # users and requests together may pass the limit by one part in this many


@dataclass(slots=True)
class _Holding:
    amount: int = 0
    parts: "dict[Hashable, _Holding]" = field(default_factory=dict)


class Room:
    """A path names a key, one of its users and one of that user's requests.

    Anyone may take what is free. Beyond that, a holder may still grow to its equal part: a key's of the
    limit, a user's of its key's part, and a request's of its user's. The others are then refused until the
    total is under the limit again. Clients can invent users, so only keys are sure of their part.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._all = _Holding()

    @property
    def held(self) -> int:
        return self._all.amount

    def has(self, path: Sequence[Hashable], more: int) -> bool:
        excess, part, holding = self.held + more - self.limit, self.limit, self._all
        if excess <= 0:
            return True
        for depth, name in enumerate(path):
            part //= len(holding.parts) + (name not in holding.parts)
            holding = holding.parts.get(name) or _Holding()
            if depth == 0 and holding.amount + more <= max(part, 1):
                return True
            if holding.amount + more <= part and excess <= -(-self.limit // _OVERDRAFT):
                return True
        return False

    def add(self, path: Sequence[Hashable], amount: int) -> None:
        """A negative amount is given back."""
        holding = self._all
        holding.amount += amount
        for name in path:
            parts, holding = holding.parts, holding.parts.setdefault(name, _Holding())
            holding.amount += amount
            if not holding.amount:
                del parts[name]
