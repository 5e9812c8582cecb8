"""DeepSeek's dialects: V3's and V3.1's calls in JSON, and V4's in DSML."""

import functools
import json
from collections import UserString
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rimuru.errors import RequestError
from rimuru.text.chat import Call, Chat, Turn, joined
from rimuru.text.dialects import TagDialect, message_of
from rimuru.text.escaping import END_THINK, THINK, Verbatim, split_thought
from rimuru.text.fields import Json
from rimuru.text.syntax import DEEPSEEK_V4, NamedSyntax
from rimuru.text.tokenizer import Tokenizer


class _DeepSeekDialect(TagDialect):
    """Its templates call their switch `thinking`. Either name sets it, and the request's goes first."""

    def _variables(self, chat: Chat, defaults: Mapping[str, Any]) -> Json:
        variables = super()._variables(chat, defaults)
        is_asked = chat.effort is not None or "enable_thinking" in chat.variables
        if "thinking" in chat.variables or ("thinking" in defaults and not is_asked):
            variables["enable_thinking"] = variables["thinking"]
        return variables

    def _render(self, chat: Chat, variables: Json) -> str:
        switch = {"thinking": variables["enable_thinking"]} if "enable_thinking" in variables else {}
        return super()._render(chat, variables | switch)


class DeepSeekV4Dialect(_DeepSeekDialect):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, DEEPSEEK_V4, opening=THINK, closing=END_THINK)

    def _messages(self, chat: Chat) -> list[Json]:
        """Its template looks for no think block in a message's text."""

        def parted(turn: Turn) -> Turn:
            _, reasoning, closer, answer = split_thought(turn.text)
            is_inline = turn.role == "assistant" and closer and not turn.reasoning
            return replace(turn, parts=[answer], reasoning=reasoning) if is_inline else turn

        return [message_of(parted(turn)) for turn in chat.turns]


class DeepSeekV3Dialect(_DeepSeekDialect):
    """The releases' templates show no tools, and some lose calls. What they leave out is written here."""

    def __init__(self, tokenizer: Tokenizer, syntax: NamedSyntax) -> None:
        super().__init__(tokenizer, syntax, opening=THINK)
        self._write = syntax.write
        self._has_switch = False  # after a result, which the prompt then ends with, the model never reasons

    def _messages(self, chat: Chat) -> list[Json]:
        turns = chat.turns
        teaches = bool(chat.tools) and not self._shows_tools
        if teaches and turns[0].role != "system":
            turns = [Turn("system", []), *turns]
        messages = [self._with_calls(turn) if self._shows_calls else self._as_text(turn) for turn in turns]
        if teaches:
            text = self._tokenizer.escaper.escape(turns[0].text)
            messages[0]["content"] = Verbatim(joined(text, self._instructions(chat)))
        return messages

    def _with_calls(self, turn: Turn) -> Json:
        """Some templates take arguments as text, and others write them as JSON. A `UserString` suits both."""
        message = message_of(turn)
        for call in message.get("tool_calls", ()):
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call["function"]["arguments"] = UserString(arguments)
        return message

    def _as_text(self, turn: Turn) -> Json:
        if not turn.calls:
            return message_of(turn)
        escaper = self._tokenizer.escaper
        calls = self._write([Call(*call) for call in escaper.escape(turn.calls)])
        return message_of(replace(turn, calls=[])) | {"content": Verbatim(escaper.answer(turn.text) + calls)}

    def _instructions(self, chat: Chat) -> str:
        tools = self._tokenizer.escaper.escape([tool.declaration()["function"] for tool in chat.tools])
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self._write([Call("", name, {"parameter": "value"}) for name in ("a_tool", "another_tool")])
        return (
            f"## Tools\nYou have these tools, one on each line:\n{listed}\n\n"
            f"To use one or more, write their names and arguments in exactly this form, and stop:\n{example}"
        )

    @functools.cached_property
    def _shows_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": "SHOWN", "description": "", "parameters": {}}}
        return "SHOWN" in self._probe([Turn("user", ["Say."])], [tool])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        """Whole, beside text, and in a second round too."""
        calls = [Call("1", "add", {"a": 1})]
        round_ = [Turn("assistant", ["So."], calls=calls), Turn("tool", ["1"], call_id="1")]
        text = "".join(self._probe([Turn("user", ["Say."]), *round_, *round_], []).split())
        return text.count("".join(self._write(calls).split())) == 2

    def _probe(self, turns: list[Turn], tools: list[Json]) -> str:
        try:
            text = self._tokenizer.render(list(map(self._with_calls, turns)), tools, {}, "ask")
        except RequestError:
            return ""
        return self._tokenizer.escaper.unescape(text)
