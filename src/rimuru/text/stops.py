"""Finds stop strings and other markers in text that comes in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back text that may be the start of a stop string. How the text is cut makes no difference."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """Returns the text that is now safe to show. Nothing may be added once a stop is `found`."""
        if not self._stops:
            return text
        text = self.held + text
        start, self.found = find_first(text, self._stops)
        self.held = "" if self.found else text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Where the first marker starts, and which it is. Without one: where more text might complete one."""
    matches = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if matches:
        return min(matches)[1:]  # the first to end is the first that a reader could see
    return min((_start_of_partial_match(text, marker) for marker in markers), default=len(text)), None


def _start_of_partial_match(text: str, marker: str) -> int:
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
