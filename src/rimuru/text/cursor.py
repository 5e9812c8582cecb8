"""Lets a parser be written as if all of its text were there, while the text still comes in pieces."""

import functools
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from rimuru.records import FinishReason

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]  # yields when it needs more text
Sink = Callable[[str], object]

BLANK = re.compile(r"\s*")
ANYTHING = re.compile(r".*", re.DOTALL)


class Marks:
    """A tag that is a token of its own is markup only as that token, and is text when it is spelt out.

    The parser gets each such token as one lone surrogate, which no decoded text can hold.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._of_tag = {tag: chr(0xD800 + index) for index, tag in enumerate(tokens)}
        self._tags = {ord(mark): tag for tag, mark in self._of_tag.items()}
        self.of_token = {tokens[tag]: mark for tag, mark in self._of_tag.items()}

    def mark(self, markup: str) -> str:
        for tag, mark in self._of_tag.items():
            markup = markup.replace(tag, mark)
        return markup

    def spell(self, text: str) -> str:
        return text.translate(self._tags)


class Cursor:
    """What is read does not depend on how the text was cut."""

    def __init__(self, read: Callable[["Cursor"], Step[None]]) -> None:
        self.ending: FinishReason | None = None
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self._steps = read(self)

    def add(self, text: str, ending: FinishReason | None = None) -> None:
        self._text, self._at, self.ending = self._text[self._at :] + text, 0, ending
        next(self._steps, None)

    @property
    def place(self) -> int:
        return len(self._taken)

    def since(self, place: int) -> str:
        return "".join(self._taken[place:])

    def rewind(self, place: int) -> None:
        text = self.since(place)
        del self._taken[place:]
        self._at -= len(text)
        if self._at < 0:
            self._text, self._at = text[: -self._at] + self._text, 0

    def peek(self, length: int = 1) -> Step[str]:
        """Shorter only at the end."""
        while len(self._text) - self._at < length and not self.ending:
            yield
        return self._text[self._at : self._at + length]

    def character(self) -> Step[str]:
        return self._advance(len((yield from self.peek())))

    def take(self, *tags: str, blanks: bool = True) -> Step[str]:
        """The first of the tags that comes next, after any blanks. If none does, nothing is taken."""
        place = self.place
        if blanks:
            yield from self.run(BLANK)
        for tag in filter(None, tags):
            while len(next_ := self._text[self._at : self._at + len(tag)]) < len(tag):
                if self.ending or not tag.startswith(next_):
                    break
                yield
            if next_ == tag:
                return self._advance(len(tag))
        self.rewind(place)
        return ""

    def sees(self, *tags: str) -> Step[bool]:
        """Whether one of the tags comes next, after any blanks."""
        place = self.place
        tag = yield from self.take(*tags)
        self.rewind(place)
        return bool(tag)

    def next_visible(self) -> Step[str]:
        """The character after any blanks, which is not taken. Empty at the end."""
        place = self.place
        yield from self.run(BLANK)
        character = yield from self.peek()
        self.rewind(place)
        return character

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Takes a run of a class of characters, which goes to `sink` as it comes."""
        place = self.place
        while True:
            match = characters.match(self._text, self._at)
            if match and (text := self._advance(len(match[0]))) and sink:
                sink(text)
            if self._at < len(self._text) or self.ending:
                return self.since(place)
            yield

    def until(self, tags: tuple[str, ...], sink: Sink | None = None) -> Step[str]:
        """Gives `sink` the text before the next tag, which is not taken. Returns it, or "" at the end."""
        whole, begun = _searches(tags)
        while True:
            match = (whole if self.ending else begun).search(self._text, self._at)
            if (text := self._advance((match.start() if match else len(self._text)) - self._at)) and sink:
                sink(text)
            if match and match[1]:
                return match[1]
            if self.ending:
                return ""
            yield

    def _advance(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        if text:
            self._at += length
            self._taken.append(text)
        return text


@functools.cache
def _searches(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a tag; and for a tag, or the start of one at the text's end. No tag may be the start of another."""
    whole = "|".join(re.escape(tag) for tag in tags if tag) or "(?!)"
    starts = "|".join(re.escape(tag[:end]) for tag in tags for end in range(1, len(tag))) or "(?!)"
    return re.compile(f"({whole})"), re.compile(rf"({whole})|(?:{starts})\Z")
