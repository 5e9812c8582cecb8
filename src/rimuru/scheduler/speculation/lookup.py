"""Drafts by n-gram lookup: what followed the last time that a request's latest tokens occurred."""

from array import array

import numpy as np

LONGEST_MATCH = 16  # tokens. A match this long is followed without looking for a better one
# Tokens become characters beyond the surrogates, which would be slow to decode.
_FIRST_CODE, _CODE_MASK = 0x10000, 0xFFFFF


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
        text, self._text = self._text, ""  # a string with one reference grows in place
        if seen + 1 == len(tokens):
            text += chr(_FIRST_CODE + (tokens[-1] & _CODE_MASK))
        else:
            codes = np.frombuffer(tokens, np.uint32)[seen:] & _CODE_MASK
            codes += _FIRST_CODE
            text += str(codes.data, "utf-32")
        self._text = text
        while self.length and seen < len(text):
            outcomes.append((self.length, is_right := text[self._source] == text[seen]))
            self._source, self.length, seen = self._source + 1, is_right * (self.length + 1), seen + 1
        while (wanted := self.length + 1 if self.length else self._shortest) <= self._longest:
            if (start := text.rfind(text[-wanted:], 0, -1)) < 0:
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
