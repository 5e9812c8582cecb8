"""What the page reads every second."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from rimuru.records import EngineStats, ExpertMap
from rimuru.server.dashboard.history import History

_PEEK_SECONDS = 0.25  # the engine answers between steps; during a long one, the last map must do
_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Feed:
    def __init__(self, stats: EngineStats) -> None:
        self.stats = stats  # the engine's latest
        self.history = History(stats, time.monotonic())
        self._map: ExpertMap | None = None
        self._mapped = asyncio.Event()

    def update(self, stats: EngineStats) -> None:
        self.history.advance(self.stats, time.monotonic())
        self.stats = stats
        if stats.expert_map is not None:
            self._map = stats.expert_map
            self._mapped.set()

    async def read(self, peek: Callable[[], None]) -> dict[str, Any]:
        """`peek` asks the engine for its map of experts, which costs nothing while nobody watches."""
        self._mapped.clear()
        peek()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._mapped.wait(), _PEEK_SECONDS)
        self.history.advance(self.stats, time.monotonic())
        return {"seconds": list(self.history.seconds), "experts": self._layers()}

    def _layers(self) -> list[str]:
        """For each layer with experts, a 1 for each that is in the pool and a 0 for each that is not."""
        if self._map is None or not self._map.per_layer:
            return []
        digits, width = self._map.resident.translate(_DIGITS).decode(), self._map.per_layer
        return [digits[start : start + width] for start in range(0, len(digits), width)]
