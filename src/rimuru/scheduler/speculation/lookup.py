"""Drafts by n-gram lookup: what followed the last time that a request's latest tokens occurred."""

from array import array

import numpy as np

LONGEST_MATCH = 16  # tokens. A match this long is followed without looking for a better one


class Lookup:
    """One request's. It follows a match for as long as that holds, and so learns without verifying."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._text = ""  # a character for each token, since strings are searched quickly
        self._source = 0  # the position after the match
        self.length = 0  # of the match, or 0 without one

    def update(self, tokens: "array[int]") -> list[tuple[int, bool]]:
        """For each new token that a match predicted: that match's length, and whether it was right."""
        seen, outcomes = len(self._text), []
        if seen == len(tokens):
            return []
        codes = np.frombuffer(tokens[seen:], np.int32) & 0xFFFFF
        self._text = text = self._text + codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        for position in range(seen, len(text)):
            if not self.length:
                break
            outcomes.append((self.length, is_right := text[self._source] == text[position]))
            self._source, self.length = self._source + 1, is_right * (self.length + 1)
        while (wanted := max(self.length + 1, self._shortest)) <= self._longest:
            if (start := text.rfind(text[-wanted:], 0, len(text) - 1)) < 0:
                break
            self._source, self.length = start + wanted, wanted
            most = min(self._source, LONGEST_MATCH)
            while self.length < most and text[self._source - self.length - 1] == text[-self.length - 1]:
                self.length += 1
        return outcomes

    def drafts(self, tokens: "array[int]", count: int) -> list[int]:
        """A match that runs into the end of the text goes on with what it has drafted."""
        period = tokens[self._source : self._source + count].tolist()
        return (period * count)[:count]
