"""Closes a reply's reasoning when it has used its budget of tokens."""

import copy
from collections import deque

from llguidance import LLTokenizer

from rimuru.text.syntax import ANALYSIS_MARKERS, CHANNEL_MARKERS, THINK_MARKERS

_RECENT_TOKENS = 32  # more than any marker has


class ThinkingBudget:
    def __init__(self, tokenizer: LLTokenizer, prompt: list[int], budget: int) -> None:
        # In Harmony any message may be reasoning. Elsewhere only the start of a reply is.
        self._reopens = len(tokenizer.tokenize_str("<|channel|>", parse_special=True)) == 1
        is_gemma = len(tokenizer.tokenize_str(CHANNEL_MARKERS[0], parse_special=True)) == 1
        markers = ANALYSIS_MARKERS if self._reopens else CHANNEL_MARKERS if is_gemma else THINK_MARKERS
        self._opener, self._closer = (tokenizer.tokenize_str(each, parse_special=True) for each in markers)
        self._left, self._generated, self._closing = budget, 0, 0
        self._recent = deque(prompt[-len(self._opener) :] if self._reopens else (), _RECENT_TOKENS)
        if len(self._closer) == 1:
            self._spell = lambda tokens: "".join(map(chr, tokens))  # so that text is never taken for a marker
            written = self._spell(prompt)
        else:
            self._spell = tokenizer.decode_str
            written = self._spell(prompt[-_RECENT_TOKENS:]).rstrip()[-len(markers[0]) :]
        self._is_open = written.rfind(self._spell(self._opener)) > written.rfind(self._spell(self._closer))

    @property
    def forced(self) -> int | None:
        return self._closer[self._closing] if self._is_open and self._left <= 0 else None

    @property
    def barred(self) -> int | None:
        """The token that would begin more reasoning."""
        is_due = self._reopens and self._left <= 0 and self._recent[-1] == self._opener[0]
        return self._opener[1] if is_due and not self._is_open else None

    def fork(self) -> "ThinkingBudget":
        other = copy.copy(self)
        other._recent = self._recent.copy()
        return other

    def accept(self, token: int) -> None:
        self._closing = (self._closing + 1) % len(self._closer) if token == self.forced else 0
        self._left -= self._is_open
        self._generated += 1
        self._recent.append(token)
        if self._is_open or self._reopens or self._generated <= len(self._opener) + 2:
            awaited = self._closer if self._is_open else self._opener
            if self._spell(awaited) in self._spell(list(self._recent)):
                self._is_open = not self._is_open
                self._recent = deque([token], _RECENT_TOKENS)
