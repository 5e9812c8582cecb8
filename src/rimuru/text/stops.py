"""Finds stop strings in text that comes in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back text that may be the start of a stop string. How the text is cut makes no difference."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None
        # Where each stop may yet start in `held`. A long stop would otherwise have all rescanned each time.
        self._starts = [0] * len(stops)

    def add(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. Nothing may be added once a stop is `found`.

        Unless it `may_stop`, a stop that this text completes is passed over; one that it begins still counts.
        """
        if not self._stops:
            return text
        text = self.held + text
        pairs = list(zip(self._stops, self._starts, strict=True))
        matches = [(at + len(stop), at, stop) for stop, start in pairs if (at := text.find(stop, start)) >= 0]
        if matches and may_stop:
            _, at, self.found = min(matches)  # the first to end is the first that a reader could see
            self.held = ""
            return text[:at]
        starts = [_start_of_partial_match(text, stop, start) for stop, start in pairs]
        safe = min(starts)
        self.held, self._starts = text[safe:], [each - safe for each in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self.held, self._starts = self.held, "", [0] * len(self._stops)
        return held


def _start_of_partial_match(text: str, stop: str, earliest: int) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, earliest))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
