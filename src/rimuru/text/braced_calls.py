"""Reads tool calls in a `BracedSyntax`, and passes on their arguments as JSON."""

import json
import re

from rimuru.text.calls import JSON_WORD, NAME, CallBuilder, JsonReader, require
from rimuru.text.cursor import BLANK, Cursor, Marks, Step
from rimuru.text.parameters import PYTHON_WORDS
from rimuru.text.syntax import BracedSyntax

_KEY = re.compile(r'[^\n"<:,{}\[\]\ud800-\udfff]*')


class BracedCallReader:
    """It also takes what models write by mistake: blanks, quoted keys, JSON's strings and Python's words."""

    def __init__(self, syntax: BracedSyntax, marks: Marks, cursor: Cursor, call: CallBuilder) -> None:
        self._prefix, self._quote, self._closer = map(
            marks.mark, (syntax.prefix, syntax.quote, syntax.closer)
        )
        self._json = JsonReader(cursor, marks)
        self._marks = marks
        self._cursor = cursor
        self._call = call

    def read(self, unopened: bool) -> Step[None]:
        cursor = self._cursor
        require((yield from cursor.take(self._prefix, blanks=not unopened)))
        name = yield from cursor.run(NAME)
        require((yield from cursor.take("{")))
        self._call.begin(name, unopened)
        yield from self._members("}")
        # More members after the object mean that a brace closed it too early.
        require((yield from cursor.next_visible()) != ",")
        self._call.finish()
        require((yield from cursor.take(self._closer)) or not unopened)

    def _members(self, bracket: str) -> Step[None]:
        """Takes the bracket that closes them, and leaves it unwritten."""
        take, write, separator = self._cursor.take, self._call.write, ""
        while not (yield from take(bracket)):
            write(separator)
            if bracket == "}":
                yield from self._key()
            yield from self._value()
            require((yield from take(",")) or (yield from self._cursor.sees(bracket)))
            separator = ", "

    def _key(self) -> Step[None]:
        if not (yield from self._string()):
            key = (yield from self._cursor.run(_KEY)).strip()
            require(key)
            self._call.write(json.dumps(key, ensure_ascii=False))
        require((yield from self._cursor.take(":")))
        self._call.write(": ")

    def _value(self) -> Step[None]:
        write = self._call.write
        if opener := (yield from self._cursor.take("{", "[")):
            write(opener)
            yield from self._members(closer := "}" if opener == "{" else "]")
            write(closer)
        elif not (yield from self._string()):
            word = yield from self._cursor.run(JSON_WORD)
            require(word)
            write(PYTHON_WORDS.get(word, word))

    def _string(self) -> Step[bool]:
        """Whether one came next. Blanks are taken in any case."""
        cursor, write = self._cursor, self._call.write

        def write_inside(text: str) -> None:
            write(json.dumps(self._marks.spell(text), ensure_ascii=False)[1:-1])

        yield from cursor.run(BLANK)
        if not (opener := (yield from cursor.take(self._quote, '"'))):
            return False
        write('"')
        if opener == '"':
            yield from self._json.string(write)
        else:
            require((yield from cursor.take((yield from cursor.until((self._quote,), write_inside)))))
        write('"')
        return True
