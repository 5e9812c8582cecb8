"""Splits a reply into reasoning, content and tool calls as it comes. How it is cut makes no difference."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from rimuru.text.calls import Syntax, WrittenCall
from rimuru.text.chat import Tool
from rimuru.text.stops import find_first

THINK, END_THINK = "<think>", "</think>"

Kind = Literal["reasoning", "content", "call"]
# Where the prompt leaves the model. "undecided": it may yet open its reasoning.
Start = Literal["undecided", "reasoning", "answer"]
_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]  # yields when it needs more text


class TextSegment(NamedTuple):
    kind: Kind
    text: str  # of a call: its arguments, whole
    name: str = ""  # of a call's tool


class Parser(ABC):
    """A subclass writes `_parse` as if the whole reply were there."""

    def __init__(self) -> None:
        self.is_reasoning = False
        self._unread = ""
        self._ended = False
        self._segments: list[TextSegment] = []
        self._blank = ""  # held back, since the blank before a marker is not part of the text
        self._steps = self._parse()

    def add(self, text: str, is_last: bool) -> list[TextSegment]:
        self._unread += text
        self._ended = is_last
        next(self._steps, None)
        segments, self._segments = self._segments, []
        return segments

    @abstractmethod
    def _parse(self) -> Step[None]: ...

    def _read(self, markers: Sequence[str]) -> Step[tuple[str, str | None]]:
        """The text before the next marker, and that marker; None at the reply's end."""
        texts = []
        while True:
            text, marker = self._take(markers)
            texts.append(text)
            if marker or self._ended:
                return "".join(texts), marker
            yield

    def _pass(self, kind: Kind, markers: Sequence[str], trim: bool = False) -> Step[str | None]:
        """As `_read`, but the text goes out as it comes. With `trim`, its last blank stays in `_blank`."""
        while True:
            text, marker = self._take(markers)
            self._say(kind, text, trim)
            if marker or self._ended:
                return marker
            yield

    def _skip(self, characters: str) -> Step[str]:
        skipped = []
        while True:
            rest = self._unread.lstrip(characters)
            skipped.append(self._unread.removesuffix(rest))
            self._unread = rest
            if rest or self._ended:
                return "".join(skipped)
            yield

    def _begins_with(self, marker: str) -> Step[bool]:
        """Takes the marker if it is there."""
        while len(self._unread) < len(marker) and marker.startswith(self._unread) and not self._ended:
            yield
        found = self._unread.startswith(marker)
        self._unread = self._unread.removeprefix(marker)
        return found

    def _say(self, kind: Kind, text: str, trim: bool = False) -> None:
        shown = text.rstrip() if trim else text
        if shown or (self._blank and not trim):
            self._segments.append(TextSegment(kind, self._blank + shown))
            self._blank = ""
        self._blank += text[len(shown) :]

    def _call(self, call: WrittenCall) -> None:
        self._blank = ""
        self._segments.append(TextSegment("call", call.arguments, call.name))

    def _take(self, markers: Sequence[str]) -> tuple[str, str | None]:
        text = self._unread
        start, marker = find_first(text, markers)
        if marker is None and self._ended:
            start = len(text)
        self._unread = text[start + len(marker or "") :]
        return text[:start], marker


class TagParser(Parser):
    """Reasoning between think tags at the start, then content with calls among it.

    A call that is malformed or cut off comes as content, so nothing is lost.
    """

    def __init__(self, start: Start, syntax: Syntax, tools: Mapping[str, Tool]) -> None:
        super().__init__()
        self._start = start
        self._syntax = syntax
        self._tools = tools
        self._openers = syntax.openers if tools else ()

    def _parse(self) -> Step[None]:
        if self._start == "undecided":
            blank = yield from self._skip(" \n")
            if (yield from self._begins_with(THINK)):
                yield from self._reasoning()
            else:
                self._unread = blank + self._unread
        elif self._start == "reasoning":
            yield from self._reasoning()
        called = False
        while opener := (yield from self._pass("content", self._openers, trim=bool(self._openers))):
            called |= yield from self._calls(opener)
        if not called:
            self._say("content", "")

    def _reasoning(self) -> Step[None]:
        self.is_reasoning = True
        yield from self._skip("\n")
        marker = yield from self._pass("reasoning", (END_THINK, *self._openers), trim=True)
        if marker not in (None, END_THINK):
            # Only the rest tells whether the model muses about a call, or makes one and forgot to close.
            rest, closed = yield from self._read([END_THINK])
            if closed:
                self._say("reasoning", f"{marker}{rest}", trim=True)
            else:
                self._unread = f"{marker}{rest}"
        self.is_reasoning, self._blank = False, ""
        yield from self._skip("\n")

    def _calls(self, opener: str) -> Step[bool]:
        closers = [self._syntax.closer] if self._syntax.closer else []
        body, closer = yield from self._read(closers)
        while closer and self._syntax.ends_in_a_value(body):
            body += closer
            more, closer = yield from self._read(closers)
            body += more
        try:
            calls, rest = self._syntax.read(body, self._tools)
        except (ValueError, RecursionError):
            self._say("content", opener + body + (closer or ""), trim=True)
            return False
        for call in calls:
            self._call(call)
        self._unread = rest + self._unread
        return True
