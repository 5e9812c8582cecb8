"""The server's last minutes, second by second, so that a page which opens late still shows a burst."""

import statistics
from collections import deque
from typing import TypedDict

from rimuru.records import EngineStats

KEPT_SECONDS = 180


class Second(TypedDict):
    # As they stood at its end.
    pool_bytes: dict[str, int]
    running: int
    waiting: int
    # Within it.
    prompt_tokens: int
    generated_tokens: int
    expert_uses: dict[str, int]
    disk_read_bytes: int | None  # None where RAM holds every expert
    first_tokens: int
    first_token_seconds: float  # their mean wait


class History:
    """Needs no timer: `advance` comes before every change, so the seconds that it ends saw none."""

    def __init__(self, stats: EngineStats, now: float) -> None:
        self.seconds: deque[Second] = deque(maxlen=KEPT_SECONDS)
        self._ends = now  # the second that is under way
        self._expert_uses, self._disk_bytes = stats.expert_uses, stats.disk_read_bytes or 0
        self._prompt_tokens = self._generated_tokens = 0
        self._waits: list[float] = []
        self.advance(stats, now)

    def advance(self, stats: EngineStats, now: float) -> None:
        """`stats` have stood since the last call."""
        if now < self._ends:
            return
        ended = int(now - self._ends) + 1
        self._ends += ended
        for _ in range(min(ended, KEPT_SECONDS + 1)):
            self._end_second(stats)

    def count_prompt(self, tokens: int, wait: float) -> None:
        self._prompt_tokens += tokens
        self._waits.append(wait)

    def count_token(self) -> None:
        self._generated_tokens += 1

    def _end_second(self, stats: EngineStats) -> None:
        self.seconds.append(
            Second(
                pool_bytes=stats.pool_bytes,
                running=stats.running,
                waiting=stats.waiting,
                prompt_tokens=self._prompt_tokens,
                generated_tokens=self._generated_tokens,
                expert_uses={
                    lane: uses - self._expert_uses[lane] for lane, uses in stats.expert_uses.items()
                },
                disk_read_bytes=stats.disk_read_bytes and stats.disk_read_bytes - self._disk_bytes,
                first_tokens=len(self._waits),
                first_token_seconds=round(statistics.fmean(self._waits or [0]), 4),
            )
        )
        self._expert_uses, self._disk_bytes, self._waits = stats.expert_uses, stats.disk_read_bytes or 0, []
        self._prompt_tokens = self._generated_tokens = 0
