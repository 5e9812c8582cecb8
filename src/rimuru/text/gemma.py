"""Gemma 4's format: reasoning in a channel that may open anywhere, and calls in a notation of their own."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from rimuru.text.chat import Chat, Tool, Turn
from rimuru.text.cursor import Cursor, Step
from rimuru.text.dialects import Dialect, Exchange, before_prefill, message_of
from rimuru.text.fields import Json
from rimuru.text.parsing import Start, TagParser
from rimuru.text.quoting import Quoting
from rimuru.text.structured.binding import Binding, needs_grammar
from rimuru.text.syntax import CHANNEL_MARKERS, GEMMA4
from rimuru.text.tokenizer import Tokenizer
from rimuru.text.typescript import TypeWriter, options_of, part_of

OPENER, CLOSER = CHANNEL_MARKERS
_LABEL = "thought"
_OPENING = f"{OPENER}{_LABEL}\n"
_NO_THOUGHT = _OPENING + CLOSER
_FIRST_CALL = re.compile(f"(?<!{re.escape(GEMMA4.closer)})(?={re.escape(GEMMA4.openers[0])})")  # of a message
_KEYWORDS = ("description", "type", "properties", "required", "nullable")  # the template skips these names
_COMBINING = ("anyOf", "oneOf", "$ref", "$defs", "definitions")


class GemmaParser(TagParser):
    """The model may reason after a tool's result even when told not to, or close a channel twice."""

    def _parse(self, cursor: Cursor) -> Step[None]:
        opener, closer = map(self.marks.mark, CHANNEL_MARKERS)
        quoting = Quoting()
        if self._start == "reasoning":
            yield from self._reason(cursor, closer)
        elif self._chat.ending == "continue":
            quoting.add(self._chat.turns[-1].text)
        content = Cursor(functools.partial(self._text, "content", quoting))
        while tag := (yield from cursor.until((opener, closer), content.add)):
            yield from cursor.take(tag)
            if tag == opener:
                yield from cursor.take(_LABEL, blanks=False)
                yield from self._reason(cursor, closer)
        content.add("", cursor.ending)
        if not self._has_called:
            self._say("content", "")


class GemmaDialect(Dialect):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, [*CHANNEL_MARKERS, *GEMMA4.markers])

    def exchange(self, chat: Chat, defaults: Mapping[str, Any]) -> Exchange:
        variables, is_bound = self._variables(chat, defaults), needs_grammar(chat)
        start: Start
        if chat.ending == "continue":
            text, start = (
                self._prefilled(chat, variables),
                "reasoning" if chat.continues_reasoning else "answer",
            )
        else:
            text = self._render(chat, variables)
            start = "reasoning" if text.endswith(_OPENING) else "answer"
        if is_bound and chat.ending == "ask" and not text.endswith((_OPENING, CLOSER)):
            # A grammar that waits for the end of reasoning would never bind a model that began none.
            thinks = variables.get("enable_thinking")
            text, start = (text + _OPENING, "reasoning") if thinks else (text + _NO_THOUGHT, "answer")
        binding = Binding(chat, self._marker_tokens, text)
        form = binding.in_tags(GEMMA4, start == "reasoning", CLOSER) if is_bound else None
        openers = GEMMA4.openers if chat.tools and not chat.callable_tools else ()
        marks = self._marks([*CHANNEL_MARKERS, *(GEMMA4.markers if chat.tools else ())])
        new_parser = functools.partial(GemmaParser, chat, marks, GEMMA4, start, is_bound)
        return Exchange(text, form, new_parser, barred=tuple(self._marks(openers).of_token))

    def _render(self, chat: Chat, variables: Json) -> str:
        tools = [_printable(tool, self._tokenizer.escaper.disguised).declaration() for tool in chat.tools]
        text = self._tokenizer.render(_messages(chat.turns), tools, variables, chat.ending)
        # The template would move what was said before calls behind their results, and end the turn there.
        said = [self._tokenizer.escaper.escape(turn.text.strip()) for turn in chat.turns if turn.calls]
        first, *rests = _FIRST_CALL.split(text)
        examples = max(len(rests) - len(said), 0)  # that a template may show in its system turn
        return first + "".join(map(str.__add__, [""] * examples + said, rests))

    def _prefilled(self, chat: Chat, variables: Json) -> str:
        reasoning, answer = self._tokenizer.escaper.escape(chat.turns[-1].reasoning_and_answer)
        thinks = {"enable_thinking": True} if reasoning or chat.continues_reasoning else {}
        asked = self._render(before_prefill(chat), variables | thinks).removesuffix(_OPENING)
        if chat.continues_reasoning:
            return asked + _OPENING + reasoning.lstrip("\n")
        return asked + (f"{_OPENING}{reasoning.strip()}\n{CLOSER}" if reasoning else "") + answer


def _messages(turns: list[Turn]) -> list[Json]:
    """The template shows only the results that follow calls, so any other comes from the user."""
    messages, awaits_results = [], False
    for turn in turns:
        if turn.role != "tool":
            awaits_results = bool(turn.calls)
        elif not awaits_results:
            turn = Turn("user", turn.parts)
        messages.append(message_of(turn) | ({"content": ""} if turn.calls else {}))
    return messages


def _printable(tool: Tool, disguised: Callable[[str], str]) -> Tool:
    """The template follows no reference and shows no union, and it leaves out fields with certain names."""
    if not tool.parameters:
        return tool
    writer = TypeWriter(tool.parameters)

    def shown(source: Any, trail: tuple[str, ...]) -> Json:
        schema, trail = writer.resolved(source, trail)
        options = [writer.resolved(each, (*trail, "")) for each in options_of(schema)]
        options += [({"type": kind}, trail) for kind in part_of(schema, "type", list)]
        others = [each for each in options if each[0].get("type") != "null"]
        own = {key: value for key, value in schema.items() if value not in ({}, []) and key not in _COMBINING}
        if len(others) < len(options):
            own["nullable"] = True
        if len(others) == 1:
            (option, trail), own = others[0], {key: own[key] for key in own if key != "type"}
            return shown({"allOf": [option], **own}, (*trail, ""))
        if others:  # it is shown as all that it may be, and told as TypeScript
            kinds = dict.fromkeys(str(each.get("type", "object")) for each, _ in others)
            told = f"{part_of(schema, 'description', str)} ({writer.type(schema, trail)})"
            own |= {"type": "|".join(kinds), "description": told.lstrip()}
        if "items" in own:
            own["items"] = shown(own["items"], (*trail, ""))
        if "properties" in own or own.get("type") == "object":
            own["properties"] = {
                disguised(name) if name in _KEYWORDS else name: shown(each, (*trail, ""))
                for name, each in schema.get("properties", {}).items()
            }
        return own

    root = shown(tool.parameters, ("#",))
    for option in options_of(tool.parameters):  # a union of objects is shown as one with all their fields
        root["properties"] = shown(option, ("#",)).get("properties", {}) | root.get("properties", {})
    return tool._replace(parameters=root | {"type": "object"})
