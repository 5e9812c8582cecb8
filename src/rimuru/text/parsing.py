"""Splits a reply into reasoning, content and tool calls as it comes. How it is cut makes no difference."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

from rimuru.records import FinishReason
from rimuru.text.braced_calls import BracedCallReader
from rimuru.text.calls import CallBuilder, JsonCallReader, TaggedCallReader, require
from rimuru.text.chat import Chat
from rimuru.text.cursor import Cursor, Marks, Step
from rimuru.text.escaping import END_THINK, THINK
from rimuru.text.named_calls import NamedCallReader
from rimuru.text.quoting import Quoting, Standing
from rimuru.text.segments import Kind, TextSegment
from rimuru.text.syntax import BracedSyntax, JsonSyntax, NamedSyntax, Syntax, TaggedSyntax

# Where the prompt leaves the model. "undecided": it may yet open its reasoning.
Start = Literal["undecided", "reasoning", "answer"]

_LINE_ENDS = re.compile("\n*")


class Parser(ABC):
    def __init__(self, chat: Chat, marks: Marks) -> None:
        self.marks = marks
        self.is_reasoning = False
        self._chat = chat
        self._segments: list[TextSegment] = []
        self._blank = ""  # held back, since the blank before a marker is not part of the text
        self._has_called = self._has_failed = False
        self._cursor = Cursor(self._parse)

    def add(self, text: str, ending: FinishReason | None) -> list[TextSegment]:
        """`text` has the `marks` of its tokens."""
        self._cursor.add(text, ending)
        segments, self._segments = self._segments, []
        return segments

    @abstractmethod
    def _parse(self, cursor: Cursor) -> Step[None]: ...

    def _say(self, kind: Kind, text: str, trim: bool = False) -> None:
        shown = text.rstrip() if trim else text
        if shown or (self._blank and not trim):
            self._segments.append(TextSegment(kind, self._blank + self.marks.spell(shown)))
            self._blank = ""
        self._blank += text[len(shown) :]

    def _calls(
        self, cursor: Cursor, start: int, read: Callable[[CallBuilder], Step[None]], hold: bool = False
    ) -> Step[str]:
        """Returns what was read from the place `start` on, and turned out to be text.

        With `hold`, nothing goes out until `read` has succeeded.
        """
        held: list[TextSegment] = []

        def emit(segment: TextSegment) -> None:
            nonlocal start
            (held if hold else self._segments).append(segment)
            if segment.kind == "call_end" and not hold:
                start, self._blank, self._has_called = cursor.place, "", True

        call, place = CallBuilder(self._chat, emit), cursor.place
        try:
            yield from read(call)
        except (ValueError, RecursionError):
            if not call.has_begun:
                cursor.rewind(place)
            elif not hold:
                self._has_failed = True
            if hold or not call.is_open:
                return cursor.since(start)
            emit(TextSegment("broken", self._blank + self.marks.spell(cursor.since(start))))
        self._segments += held
        self._blank, self._has_called = "", self._has_called or bool(held)
        return ""


class TagParser(Parser):
    """Reasoning between think tags at the start, then content with calls among it."""

    def __init__(self, chat: Chat, marks: Marks, syntax: Syntax, start: Start, is_bound: bool) -> None:
        """`is_bound`: a grammar applies from the end of reasoning."""
        super().__init__(chat, marks)
        self._syntax = syntax
        self._start = start
        self._is_bound = is_bound
        self._openers = tuple(map(marks.mark, syntax.openers)) if chat.callable_tools else ()

    def _parse(self, cursor: Cursor) -> Step[None]:
        mark, quoting = self.marks.mark, Quoting()
        if self._start == "reasoning" or (
            self._start == "undecided" and (yield from cursor.take(mark(THINK)))
        ):
            yield from self._reason(cursor, mark(END_THINK))
        elif self._chat.ending == "continue":
            quoting.add(self._chat.turns[-1].text)
        yield from self._text("content", quoting, cursor)
        if not self._has_called:
            self._say("content", "")

    def _reason(self, cursor: Cursor, closer: str) -> Step[None]:
        """Only its closer ends reasoning, as for the grammar. What the closer cuts off is no call."""
        self.is_reasoning, held, self._blank = True, self._blank, ""
        yield from cursor.run(_LINE_ENDS)
        reasoning = Cursor(functools.partial(self._text, "reasoning", Quoting()))
        closer = yield from cursor.until((closer,), reasoning.add)
        reasoning.add("", "length" if closer else cursor.ending)
        self.is_reasoning, self._blank = False, held
        yield from cursor.take(closer)
        yield from cursor.run(_LINE_ENDS)

    def _text(self, kind: Kind, quoting: Quoting, cursor: Cursor) -> Step[None]:
        openers = () if kind == "reasoning" and self._is_bound else self._openers

        def say(text: str) -> None:
            if openers:
                quoting.add(self.marks.spell(text))
            self._say(kind, text, trim=bool(openers) or kind == "reasoning")

        # A model may forget the opener, so a call is looked for at the start of each line too.
        tags = (*openers, "\n") if openers and self._syntax.closer and not self._chat.form else openers
        tag = "\n" if "\n" in tags else (yield from cursor.until(tags, say))
        while tag:
            if unopened := tag == "\n":
                say((yield from cursor.take(tag, blanks=False)))
            start = cursor.place
            if not unopened:
                yield from cursor.take(tag)
            standing = self._standing(kind, quoting, unopened)
            if standing == "quoted":
                say(cursor.since(start))
            else:
                read = functools.partial(self._read_calls, cursor, unopened, standing)
                say((yield from self._calls(cursor, start, read, hold=standing == "doubtful")))
            tag = yield from cursor.until(tags, say)

    def _standing(self, kind: Kind, quoting: Quoting, unopened: bool) -> Standing:
        standing = quoting.standing()
        if self._chat.form is not None and kind == "content":  # the reply is calls, or else all answer
            return "quoted" if quoting.last else "meant"
        if standing == "quoted" or (unopened and quoting.last.endswith(self._syntax.openers)):
            return "quoted"
        # What follows a failed call may be the rest of one of its values.
        if (
            kind == "reasoning"
            or self._has_failed
            or (unopened and not isinstance(self._syntax, TaggedSyntax))
        ):
            return "doubtful"
        return standing

    def _read_calls(
        self, cursor: Cursor, unopened: bool, standing: Standing, call: CallBuilder
    ) -> Step[None]:
        reader: JsonCallReader | BracedCallReader | NamedCallReader | TaggedCallReader
        if isinstance(self._syntax, JsonSyntax):
            reader = JsonCallReader(self._syntax, self.marks, cursor, call)
        elif isinstance(self._syntax, BracedSyntax):
            reader = BracedCallReader(self._syntax, self.marks, cursor, call)
        elif isinstance(self._syntax, NamedSyntax):
            reader = NamedCallReader(self._syntax, self.marks, cursor, call)
        else:
            reader = TaggedCallReader(self._syntax, self.marks, cursor, call, self._is_bound)
        yield from reader.read(unopened)
        if standing == "doubtful":
            while (yield from cursor.next_visible()):
                yield from cursor.run(_LINE_ENDS)
                yield from reader.read(unopened=not (yield from cursor.take(*self._openers)))
            require(cursor.ending == "stop")
