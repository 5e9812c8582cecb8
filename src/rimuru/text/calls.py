"""Reads tool calls as they are written, and passes on their arguments as JSON."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from rimuru.text.chat import Chat, Tool
from rimuru.text.cursor import ANYTHING, BLANK, Cursor, Marks, Sink, Step
from rimuru.text.fields import Json
from rimuru.text.parameters import Parameter
from rimuru.text.segments import TextSegment
from rimuru.text.syntax import JsonSyntax, TaggedSyntax

NAME = re.compile(r"[\w.:/-]*", re.ASCII)
_KEY = re.compile("[^\n<>\ud800-\udfff]*")
_QUOTED_KEY = re.compile('[^\n<>"\ud800-\udfff]*')
JSON_WORD = re.compile(r"[\w.+-]*")
_JSON_BETWEEN = re.compile(r"[\w\s,:.+-]*")  # all but strings and brackets
_JSON_CHARACTERS = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"\s*(?:[-+.\deE]*|[a-zA-Z]{4,5})\s*")
_TELLING_LENGTH = 64  # of a bare value's start, from which its type is told


class MalformedCall(ValueError):
    pass


def require(condition: object) -> None:
    if not condition:
        raise MalformedCall


class CallBuilder:
    """Makes the segments of one call after another."""

    def __init__(self, chat: Chat, emit: Callable[[TextSegment], None]) -> None:
        self._chat = chat
        self._emit = emit
        self._arguments: list[str] = []
        self.tool: Tool | None = None  # of the latest call, if the request declares it
        self.has_begun = self.is_open = False

    def declared(self, name: str) -> Tool | None:
        return next((tool for tool in self._chat.tools if tool.name == name), None)

    def begin(self, name: object, unopened: bool = False) -> None:
        """A name that no tool has still makes a call, so that the client can tell the model its mistake."""
        if not (isinstance(name, str) and name and NAME.fullmatch(name)):
            raise MalformedCall
        self.tool = self.declared(name)
        require(self.tool or not unopened)
        self.has_begun = True
        allowed = self._chat.callable_tools
        require(allowed and (self.tool is None or any(tool.name == name for tool in allowed)))
        self._arguments, self.is_open = ["{"], True
        self._emit(TextSegment("call", "{", name))

    def write(self, text: str) -> None:
        """`text` must not close the object."""
        self._arguments.append(text)
        self._emit(TextSegment("arguments", text))

    def finish(self) -> None:
        """Raises `ValueError` unless the call could come back to us in a conversation's history."""
        arguments = from_json("".join(self._arguments) + "}", allow_inf_nan=False)
        json.dumps(arguments, allow_nan=False)  # 1e999 is read as infinity
        self.is_open = False
        self._emit(TextSegment("call_end", "}"))


class JsonReader:
    """Passes JSON on as it is written, but for the line ends that models leave unescaped in strings."""

    def __init__(self, cursor: Cursor, marks: Marks) -> None:
        self._cursor = cursor
        self._marks = marks

    def value(self) -> Step[Any]:
        yield from self._cursor.run(BLANK)
        if word := (yield from self._cursor.run(JSON_WORD)):
            return from_json(word)
        texts = [(yield from self._cursor.take('"', "{", "["))]
        require(texts[0])
        last = yield from (self.string if texts[0] == '"' else self.inside)(texts.append)
        return from_json("".join(texts) + last)

    def inside(self, write: Sink) -> Step[str]:
        """What follows an opening bracket. Takes the bracket that closes it, and returns it unwritten."""
        depth = 1
        while True:
            yield from self._cursor.run(_JSON_BETWEEN, write)
            character = yield from self._cursor.take(*'"{}[]')
            require(character)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return character
            write(character)
            if character == '"':
                write((yield from self.string(write)))

    def characters(self, pattern: re.Pattern[str], write: Sink) -> Step[str]:
        """A run of text, written as the inside of a string."""
        spell = self._marks.spell
        return self._cursor.run(pattern, lambda text: write(_encode(spell(text))[1:-1]))

    def string(self, write: Sink) -> Step[str]:
        while True:
            yield from self.characters(_JSON_CHARACTERS, write)
            if (yield from self._cursor.character()) == '"':
                return '"'
            escaped = yield from self._cursor.character()
            require(escaped and escaped in '"\\/bfnrtu')
            write(f"\\{escaped}")


class JsonCallReader:
    def __init__(self, syntax: JsonSyntax, marks: Marks, cursor: Cursor, call: CallBuilder) -> None:
        self._closer = marks.mark(syntax.closer or "")
        self._json = JsonReader(cursor, marks)
        self._cursor = cursor
        self._call = call

    def read(self, unopened: bool) -> Step[None]:
        """Without its opener, only the closer tells a call from an answer in JSON."""
        take = self._cursor.take
        in_list = not unopened and (yield from take("["))
        while True:
            require((yield from take("{", blanks=not unopened)))
            yield from self._object(unopened)
            while (yield from take("}")):
                pass
            # More members after the object mean that a brace closed it too early.
            require(in_list or (yield from self._cursor.next_visible()) not in (",", '"'))
            more = in_list and (yield from take(","))
            require(not more or (yield from self._cursor.next_visible()) in ("{", "]", ""))
            self._call.finish()
            if (yield from self._cursor.next_visible()) != "{":
                break
        if in_list:
            yield from take("]")
        require((yield from take(self._closer)) or not unopened)

    def _object(self, unopened: bool) -> Step[None]:
        take, call = self._cursor.take, self._call
        members: Json = {}
        while True:
            require((yield from self._cursor.sees('"')))
            key = yield from self._json.value()
            key = "arguments" if key == "parameters" else key
            require(
                key in ("name", "arguments", "id", "type") and key not in members and (yield from take(":"))
            )
            if key == "arguments" and "name" in members and (yield from take("{")):
                call.begin(members["name"], unopened)
                members[key] = yield from self._json.inside(call.write)
                require(members[key] == "}")
            else:
                require(not unopened or (yield from self._cursor.sees('"')))
                members[key] = yield from self._json.value()
            if not (yield from take(",")):
                break
        require((yield from take("}")) or (yield from self._cursor.sees(self._closer)))  # often forgotten
        if not call.is_open:
            arguments = members.get("arguments") or {}
            arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
            require(isinstance(arguments, dict))
            text = _encode(arguments)
            text.encode()  # refuses half a character
            call.begin(members.get("name"), unopened)
            call.write(text[1:-1])


class TaggedCallReader:
    """Nothing in a value is escaped, so a tag ends one only where the rest of a call follows.

    Under a grammar (`exact`) no value holds its closing tag, and none lacks it.
    """

    def __init__(
        self, syntax: TaggedSyntax, marks: Marks, cursor: Cursor, call: CallBuilder, exact: bool
    ) -> None:
        self._syntax = syntax
        self._marks = marks
        self._cursor = cursor
        self._call = call
        self._exact = exact
        self._given: dict[str, str] = {}
        self._is_json: bool | None = None  # by the opening of the latest key's value, if that tells
        self._goes_on = False  # the value was seen to have its closer further on
        self._is_followed = False  # by another call of its group

    def read(self, unopened: bool) -> Step[None]:
        yield from self._read_call(unopened)
        while self._is_followed:
            yield from self._read_call(unopened=False)

    def _read_call(self, unopened: bool) -> Step[None]:
        name = yield from self._name(blanks=not unopened)
        self._call.begin(name, unopened)
        self._given = {}
        key = yield from self._key()
        require(key or any((yield from self._last_tags())))
        while key:
            key = yield from self._argument(key)
        self._call.finish()

    def _tag(self, markup: str) -> str:
        return self._marks.mark(markup.strip())

    def _name(self, blanks: bool = True) -> Step[str]:
        """Empty unless the rest of a call follows it."""
        cursor, syntax = self._cursor, self._syntax
        if blanks:
            yield from cursor.run(BLANK)
        before, after = map(self._tag, syntax.name)
        if before and not (yield from cursor.take(before, blanks=False)):
            return ""
        name = yield from cursor.run(NAME)
        if not name or (after and not (yield from cursor.take(after))):
            return ""
        # Where no tags surround a name, a word between the opener and the closer may be prose.
        endings = (syntax.end, syntax.closer) if before or self._call.declared(name) else ()
        return name if (yield from cursor.sees(*map(self._tag, (syntax.key.before, *endings)))) else ""

    def _key(self) -> Step[str]:
        """With the opening of its value. Takes nothing if there is none."""
        cursor, syntax = self._cursor, self._syntax
        place = cursor.place
        if (yield from cursor.take(self._tag(syntax.key.before))):
            key = yield from cursor.run(_QUOTED_KEY if syntax.key.after.startswith('"') else _KEY)
            if key and (yield from cursor.take(self._tag(syntax.key.after))):
                if opening := self._tag(syntax.value.before):
                    if taken := (yield from cursor.take(opening, self._tag(syntax.json_opening))):
                        self._is_json = taken != opening if syntax.json_opening else None
                        return key
                else:
                    yield from cursor.take(syntax.value.before, blanks=False)
                    return key
        cursor.rewind(place)
        return ""

    def _argument(self, key: str) -> Step[str]:
        """Returns the next key, or nothing at the call's end."""
        texts: list[str] = []
        if key in self._given:  # its first value has gone out
            following = yield from self._value(key, texts.append)
            require("".join(texts) == self._given[key])
            return following
        self._call.write(f"{', ' if self._given else ''}{_encode(key)}: ")
        value = Cursor(functools.partial(self._write_value, self._parameter(key)))
        following = yield from self._value(key, value.add)
        value.add("", "stop")
        self._given[key] = value.since(0)
        return following

    def _parameter(self, key: str) -> Parameter:
        tool = self._call.tool
        return Parameter((tool and tool.parameters) or {}, key, self._given, self._is_json)

    def _value(self, key: str, sink: Sink) -> Step[str]:
        cursor, syntax, mark = self._cursor, self._syntax, self._marks.mark
        closers = (mark(syntax.value.after), self._tag(syntax.value.after))
        next_key = mark(syntax.key.before)
        end = mark(syntax.end.rstrip() or syntax.end + syntax.closer)
        inner_start = self._tag(syntax.name.before or syntax.openers[0])
        inner_end = self._tag(syntax.end.strip() or syntax.closer)
        tags = closers[:1] if self._exact else (*closers, next_key, end, inner_start)
        depth = 0  # of the calls that the value quotes
        self._goes_on = False
        while tag := (yield from cursor.until((inner_start, inner_end) if depth else tags, sink)):
            place = cursor.place
            if tag == inner_start:
                yield from cursor.take(self._tag(syntax.openers[0]))
                depth += bool((yield from self._name()))
            elif depth:
                depth -= 1
            else:
                is_closed = tag in closers
                if is_closed:
                    yield from cursor.take(tag, blanks=False)
                if following := (yield from self._key()):
                    is_new = following != key and following not in self._given
                    if is_closed or (is_new and self._parameter(following).is_declared):
                        return following
                elif (yield from self._ending(is_closed)):
                    return ""
            cursor.rewind(place)
            sink((yield from cursor.take(tag, blanks=False)))
        raise MalformedCall

    def _last_tags(self) -> Step[tuple[str, str]]:
        """In a group, the start of the next call stands for the closer, and is not taken."""
        cursor, syntax = self._cursor, self._syntax
        end, following = (yield from cursor.take(self._tag(syntax.end))), self._tag(syntax.name.before)
        self._is_followed = bool(syntax.grouped and end and (yield from cursor.sees(following)))
        return end, following if self._is_followed else (yield from cursor.take(self._tag(syntax.closer)))

    def _ending(self, value_is_closed: bool) -> Step[bool]:
        """Takes the call's last tags, of which the model may forget one, if they are not part of a value."""
        cursor = self._cursor
        has_end, has_closer = yield from self._last_tags()
        is_regular = bool(has_closer) and has_end == self._tag(self._syntax.end)
        if self._exact or not (has_end or has_closer):
            return is_regular
        if not (yield from cursor.next_visible()):
            return cursor.ending == "stop" or (is_regular and value_is_closed)
        place = cursor.place
        yield from cursor.take(*map(self._tag, self._syntax.openers))
        is_over = bool((yield from self._name()))
        cursor.rewind(place)
        if is_over or not is_regular:
            return is_over
        if value_is_closed or not self._goes_on:
            self._goes_on = yield from self._value_goes_on(value_is_closed)
            cursor.rewind(place)
        return not self._goes_on

    def _value_goes_on(self, seemed_closed: bool) -> Step[bool]:
        """Whether a value's end is still to come, or may have been when the reply was cut off."""
        cursor, syntax = self._cursor, self._syntax
        closer, next_key = self._tag(syntax.value.after), self._tag(syntax.key.before)
        other_call = (next_key, *map(self._tag, syntax.openers)) if seemed_closed else ()
        while (tag := (yield from cursor.until((closer, *other_call)))) == closer:
            yield from cursor.take(closer)
            if (yield from cursor.take(next_key, self._tag(syntax.end), self._tag(syntax.closer))):
                return True
        return not tag and cursor.ending == "length"

    def _write_value(self, parameter: Parameter, value: Cursor) -> Step[None]:
        """It streams once its start has shown its type."""
        reader, write, types = JsonReader(value, self._marks), self._call.write, parameter.types
        is_text = types == {"string"} and not parameter.is_json
        if not is_text and len(head := (yield from value.peek(_TELLING_LENGTH))) == _TELLING_LENGTH:
            container = {"{": "object", "[": "array"}.get(head.lstrip()[:1])
            may_be_other = _SCALAR.fullmatch(head) or (container and types & {"object", "array"})
            is_text = not (may_be_other or parameter.is_json)
            if container in types and "string" not in types and _may_be_json(self._marks.spell(head)):
                write((yield from value.take("{", "[")))
                write((yield from reader.inside(write)))
                return require(not (yield from value.next_visible()))
        if is_text:
            write('"')
            yield from reader.characters(ANYTHING, write)
            write('"')
        else:
            write(_encode(parameter.value_of(self._marks.spell((yield from value.run(ANYTHING))))))


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def _may_be_json(start: str) -> bool:
    with contextlib.suppress(ValueError):
        from_json(start, allow_partial=True)
        return True
    return False
