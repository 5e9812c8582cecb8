"""Ends a suggestion for an editor between two lines: where its block ends, or once its time is up."""

import time


class LineLimits:
    def __init__(self, least_indent: int, seconds: float | None) -> None:
        """Time counts from the first token."""
        self._least_indent, self._seconds = least_indent, seconds
        self._began: float | None = None
        self._indent: int | None = None  # of a line that is blank so far. The first continues the user's
        self.is_reached = False

    def add(self, text: str) -> str:
        """The part of `text` that comes before any limit."""
        now = time.monotonic()
        self._began = self._began or now
        for index, character in enumerate(text):
            if character == "\n":
                self._indent = 0
                self.is_reached = self._seconds is not None and now - self._began > self._seconds
            elif self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and character != "\r":
                self.is_reached, self._indent = self._indent < self._least_indent, None
            if self.is_reached:
                return text[:index]
        return text
