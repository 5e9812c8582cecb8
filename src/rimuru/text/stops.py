"""Finds stop strings and other markers in text that comes in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back text that may be the start of a stop string. How the text is cut makes no difference."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None
        # Where each stop may yet start in `held`. A long stop would otherwise have all rescanned each time.
        self._starts = [0] * len(stops)

    def add(self, text: str) -> str:
        """Returns the text that is now safe to show. Nothing may be added once a stop is `found`."""
        if not self._stops:
            return text
        text = self.held + text
        start, self.found, starts = _scan(text, self._stops, self._starts)
        self.held = "" if self.found else text[start:]
        self._starts = [each - start for each in starts]
        return text[:start]

    def flush(self) -> str:
        held, self.held, self._starts = self.held, "", [0] * len(self._stops)
        return held


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Where the first marker starts, and which it is. Without one: where more text might complete one."""
    return _scan(text, markers, [0] * len(markers))[:2]


def _scan(text: str, markers: Sequence[str], starts: list[int]) -> tuple[int, str | None, list[int]]:
    """As `find_first`, for markers that begin no earlier than their `starts`, which it brings up to date."""
    pairs = list(zip(markers, starts, strict=True))
    matches = [
        (at + len(marker), at, marker) for marker, start in pairs if (at := text.find(marker, start)) >= 0
    ]
    if matches:
        _, at, marker = min(matches)  # the first to end is the first that a reader could see
        return at, marker, starts
    starts = [_start_of_partial_match(text, marker, start) for marker, start in pairs]
    return min(starts, default=len(text)), None, starts


def _start_of_partial_match(text: str, marker: str, earliest: int) -> int:
    start = text.find(marker[0], max(len(text) - len(marker) + 1, earliest))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
