"""Prompts as runs of consecutive tokens."""

import random


class TokenRuns:
    """No two prompts start with the same token, until every token has started one.

    A server that is not `fresh` may have cached an earlier run's prompts. Then all first tokens move by one
    random distance, which leaves the work the same.
    """

    def __init__(self, vocab_size: int, fresh: bool) -> None:
        self._vocab_size = vocab_size
        self._starts: set[int] = set()
        self._random = random.Random("warm-up")
        self._shift = 0 if fresh else random.SystemRandom().randrange(vocab_size)

    def begin(self, case: str) -> None:
        """So that a case's prompts do not depend on the cases before it."""
        self._random.seed(case)

    def new_prompt(self, length: int) -> list[int]:
        return self.prompt(self.new_opening(), length)

    def new_opening(self) -> tuple[int, int]:
        """The first two tokens of a new prompt."""
        if len(self._starts) == self._vocab_size:
            self._starts.clear()
            self._shift += 1  # first tokens come again, but before other second ones
        while (start := self._random.randrange(self._vocab_size)) in self._starts:
            pass
        self._starts.add(start)
        return (start + self._shift) % self._vocab_size, (start + 1) % self._vocab_size

    def prompt(self, opening: tuple[int, int], length: int) -> list[int]:
        return [opening[0], *self.run_from(opening[1], length - 1)]

    def run_from(self, start: int, length: int) -> list[int]:
        return [(start + n) % self._vocab_size for n in range(length)]
