"""Harmony, the format of gpt-oss: a reply is a run of messages, each with a header that names its channel."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any

from rimuru.sampling import StructuredOutputsParams
from rimuru.text.calls import written_call
from rimuru.text.chat import Chat, Tool, Turn, joined
from rimuru.text.dialects import Dialect, Exchange, message_of
from rimuru.text.fields import Json
from rimuru.text.grammar import ANY_TEXT, Grammar, arguments_schema
from rimuru.text.parsing import Kind, Parser, Step
from rimuru.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)

_ANALYSIS, _FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")  # it may stand before the channel, or after


class HarmonyParser(Parser):
    def __init__(self, written: str, has_tools: bool) -> None:
        """`written` is what the prompt holds of the first message's header."""
        super().__init__()
        self._unread = written
        self._has_tools = has_tools

    def _parse(self) -> Step[None]:
        seen: set[Kind] = set()
        while True:
            header, marker = yield from self._read([MESSAGE])
            if marker is None:
                if CHANNEL not in header and START not in header and not _RECIPIENT.search(header):
                    self._say("content", header)  # the model wrote no header at all
                return
            if recipient := _RECIPIENT.search(header):
                body, _ = yield from self._read(ENDS)
                if not self._try_call(recipient[1], body):
                    self._say("content", body)
                continue
            kind: Kind = "reasoning" if f"{CHANNEL}analysis" in header else "content"
            self.is_reasoning = kind == "reasoning"
            self._say(kind, "\n\n" if kind in seen else "")
            seen.add(kind)
            yield from self._pass(kind, ENDS)
            self.is_reasoning = False

    def _try_call(self, name: str, body: str) -> bool:
        with contextlib.suppress(ValueError, RecursionError):
            if self._has_tools and body:
                self._call(written_call(name, body))
                return True
        return False


class HarmonyDialect(Dialect):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, MARKERS)

    def exchange(self, chat: Chat, defaults: Mapping[str, Any]) -> Exchange:
        variables = self._variables(chat, defaults)
        declarations = [_printable(tool).declaration() for tool in chat.shown_tools]
        text = self._tokenizer.render(_messages(chat.turns), declarations, variables, chat.ending)
        tools, form = chat.callable_tools, chat.form
        thinks = variables.get("enable_thinking") is not False
        bound = form is not None or chat.choice.mode == "required" or any(tool.strict for tool in tools)
        header = ""
        if chat.ending == "continue":
            header = _FINAL
        elif chat.ending == "none":
            form = self._form(chat, "") if bound else None
        elif thinks and bound:  # the grammar waits for the end of a message, which must be the reasoning
            text, header = text + _ANALYSIS, _ANALYSIS
            form = self._after(ENDS[0], self._form(chat, f"{START}assistant"))
        elif not thinks and tools:
            text += f"{_ANALYSIS}{ENDS[0]}{START}assistant"
            form = self._form(chat, "") if bound else None
        elif not thinks:
            text, header = text + _FINAL, _FINAL
        return Exchange(
            text, form, functools.partial(HarmonyParser, header, bool(tools)), self._special(MARKERS)
        )

    def _form(self, chat: Chat, opening: str) -> StructuredOutputsParams:
        """One message: a call, or the final answer."""
        grammar = Grammar(self._marker_tokens)
        messages = [
            grammar.literal(f"commentary to=functions.{tool.name} {CONSTRAIN}json{MESSAGE}")
            + f" {grammar.json(arguments_schema(tool), strict=tool.strict)}"
            for tool in chat.callable_tools
        ]
        if chat.choice.mode != "required":
            answer = grammar.answer(chat.form) if chat.form else ANY_TEXT
            messages.append(f"{grammar.literal(f'final{MESSAGE}')} {answer}")
        start = f"{grammar.literal(opening + CHANNEL)} {grammar.rule(*messages)}"
        return StructuredOutputsParams(grammar=grammar.text(start))


def _messages(turns: list[Turn]) -> list[Json]:
    """The template shows one call of a message, and names each result after the call just before it."""
    messages = []
    placed: set[int] = set()
    for index, turn in enumerate(turns):
        if not turn.calls:
            if index not in placed:
                messages.append(message_of(turn))
            continue
        results: dict[str, int] = {}
        for later in range(index + 1, len(turns)):
            if turns[later].role != "tool":
                break
            results.setdefault(turns[later].call_id, later)
        thinking = joined(turn.reasoning, turn.text)  # it raises if given both
        for call in turn.calls:
            messages.append(message_of(Turn("assistant", [], calls=[call])) | {"thinking": thinking})
            thinking = ""
            if (result := results.pop(call.id, None)) is not None:
                messages.append(message_of(turns[result]))
                placed.add(result)
    return messages


def _printable(tool: Tool) -> Tool:
    """The template adds a description, and the default of a choice, to a string without converting them."""
    parameters = tool.parameters
    if parameters and isinstance(properties := parameters.get("properties"), dict):
        converted = {
            key: each | {"default": str(each["default"])}
            for key, each in properties.items()
            if isinstance(each, dict) and "default" in each and ("enum" in each or "oneOf" in each)
        }
        parameters = parameters | {"properties": properties | converted}
    return tool._replace(description=tool.description or "", parameters=parameters)
