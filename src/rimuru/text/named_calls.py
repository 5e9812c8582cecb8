"""Reads calls that are a name between markers, and then the arguments in JSON."""

from rimuru.text.calls import NAME, CallBuilder, JsonReader, require
from rimuru.text.cursor import BLANK, Cursor, Marks, Step
from rimuru.text.syntax import NamedSyntax


class NamedCallReader:
    def __init__(self, syntax: NamedSyntax, marks: Marks, cursor: Cursor, call: CallBuilder) -> None:
        self._syntax, self._marks, self._cursor, self._call = syntax, marks, cursor, call

    def read(self, unopened: bool) -> Step[None]:
        """The model may forget the markers that close a call or the group."""
        syntax, cursor = self._syntax, self._cursor
        before = self._marks.mark(syntax.name.before)
        require((yield from cursor.take(before, blanks=not unopened)))
        while True:
            yield from cursor.run(BLANK)
            name = yield from cursor.run(NAME)
            require((yield from self._take(syntax.name.after)) and (yield from cursor.take("{")))
            self._call.begin(name, unopened)
            require((yield from JsonReader(cursor, self._marks).inside(self._call.write)) == "}")
            # More members after the object mean that a brace closed it too early.
            require((yield from cursor.next_visible()) not in (",", '"'))
            yield from self._take(syntax.end)
            self._call.finish()
            if not (yield from cursor.take(before)):
                break
        yield from self._take(syntax.closer)

    def _take(self, markup: str) -> Step[bool]:
        """As many of its words as come next, with any blanks between them. True if that is all."""
        for word in markup.split():
            if not (yield from self._cursor.take(self._marks.mark(word))):
                return False
        return True
