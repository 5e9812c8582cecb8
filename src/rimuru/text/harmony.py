"""Harmony, the format of gpt-oss: a reply is a run of messages, each with a header that names its channel."""

import functools
import re
from collections import UserString, deque
from collections.abc import Mapping
from typing import Any

from rimuru.text.calls import CallBuilder, JsonReader, require
from rimuru.text.chat import Chat, Tool, Turn, joined
from rimuru.text.cursor import BLANK, Cursor, Marks, Step
from rimuru.text.dialects import Dialect, Exchange, before_prefill, message_of
from rimuru.text.fields import Json
from rimuru.text.parsing import Parser
from rimuru.text.segments import Kind
from rimuru.text.structured.binding import Binding, Stage, needs_grammar
from rimuru.text.tokenizer import Tokenizer
from rimuru.text.typescript import printable_parameters

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)

_ANALYSIS, _FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<\ud800-\udfff]+)")  # before the channel, or after


class HarmonyParser(Parser):
    def __init__(self, chat: Chat, marks: Marks, written: str) -> None:
        """`written` is what the prompt holds of the first message's header."""
        super().__init__(chat, marks)
        self._ends = tuple(map(marks.mark, ENDS))
        self._cursor.add(marks.mark(written))

    def _parse(self, cursor: Cursor) -> Step[None]:
        start, channel, message = map(self.marks.mark, (START, CHANNEL, MESSAGE))
        seen: set[Kind] = set()
        while (yield from cursor.peek()):
            place = cursor.place
            has_body = yield from cursor.until((message,))
            header = cursor.since(place)
            if not has_body:
                if channel not in header and start not in header and not _RECIPIENT.match(header.lstrip()):
                    self._say("content", header)  # the model wrote no header at all
                return
            yield from cursor.take(message)
            kind: Kind = "content"
            if recipient := _RECIPIENT.search(header):
                read = functools.partial(self._call, recipient[1], cursor)
                self._say(kind, (yield from self._calls(cursor, cursor.place, read)))
            else:
                self.is_reasoning = f"{channel}analysis" in header
                kind = "reasoning" if self.is_reasoning else kind
                self._say(kind, "\n\n" if kind in seen else "")
                seen.add(kind)
            yield from cursor.take((yield from cursor.until(self._ends, functools.partial(self._say, kind))))
            self.is_reasoning = False

    def _call(self, name: str, cursor: Cursor, call: CallBuilder) -> Step[None]:
        require((yield from cursor.take("{")))
        call.begin(name)
        require((yield from JsonReader(cursor, self.marks).inside(call.write)) == "}")
        yield from cursor.run(BLANK)
        require(not (yield from cursor.peek()) or (yield from cursor.sees(*self._ends)))
        call.finish()


class HarmonyDialect(Dialect):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, MARKERS)

    def exchange(self, chat: Chat, defaults: Mapping[str, Any]) -> Exchange:
        variables = self._variables(chat, defaults)
        text = self._render(chat, variables)
        thinks, is_bound = variables.get("enable_thinking") is not False, needs_grammar(chat)
        stage: Stage = "undecided"
        if chat.ending == "continue":
            stage = "reasoning" if chat.continues_reasoning else "answer"
        elif chat.ending == "none":
            stage = "header"
        elif thinks and is_bound:  # the grammar waits for the end of a message, which must be the reasoning
            text, stage = text + _ANALYSIS, "reasoning"
        elif not thinks and chat.callable_tools:
            text, stage = f"{text}{_ANALYSIS}{ENDS[0]}{START}assistant", "header"
        elif not thinks:
            text, stage = text + _FINAL, "answer"
        bars_calls = chat.tools and not chat.callable_tools
        form = Binding(chat, self._marker_tokens, text).in_harmony(stage) if is_bound or bars_calls else None
        header = {"reasoning": _ANALYSIS, "answer": _FINAL}.get(stage, "")
        return Exchange(text, form, functools.partial(HarmonyParser, chat, self._marks(MARKERS), header))

    def _render(self, chat: Chat, variables: Json) -> str:
        if chat.ending != "continue":
            declarations = [_printable(tool).declaration() for tool in chat.tools]
            return self._tokenizer.render(_messages(chat.turns), declarations, variables, chat.ending)
        text = self._render(before_prefill(chat), variables)
        reasoning, answer = self._tokenizer.escaper.escape(chat.turns[-1].reasoning_and_answer)
        if chat.continues_reasoning:
            return text + _ANALYSIS + reasoning
        thought = f"{_ANALYSIS}{reasoning}{ENDS[0]}{START}assistant" if reasoning else ""
        return text + thought + _FINAL + answer


def _messages(turns: list[Turn]) -> list[Json]:
    """The template shows one call of a message, and names each result after the call just before it."""
    messages = []
    unanswered: deque[Json] = deque()
    for turn in turns:
        if turn.calls:
            thinking = joined(turn.reasoning, turn.text)  # it raises if given both
            for call in turn.calls:
                unanswered.append(message_of(Turn("assistant", [], calls=[call])) | {"thinking": thinking})
                thinking = ""
        elif turn.role == "tool":  # it would write a string as JSON
            messages += [unanswered.popleft()] if unanswered else []
            messages.append(message_of(turn) | {"content": UserString(turn.text)})
        else:
            messages += [*unanswered, message_of(turn)]
            unanswered.clear()
    return [*messages, *unanswered]


def _printable(tool: Tool) -> Tool:
    """The template fails on a tool without a description."""
    parameters = tool.parameters and printable_parameters(tool.parameters)
    return tool._replace(description=tool.description or "", parameters=parameters)
