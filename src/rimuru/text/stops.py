"""Finds stop strings in text that comes in pieces."""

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
        matches = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            _, start, self.found = min(matches)  # the first to end is the first that a reader could see
            self.held = ""
        else:
            start = min(_start_of_partial_match(text, stop) for stop in self._stops)
            self.held = text[start:]
        return text[:start]


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
