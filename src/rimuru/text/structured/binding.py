"""The grammar that binds a reply in a conversation: its calls, or else its answer."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from rimuru.sampling import StructuredOutputsParams, WrittenGrammar
from rimuru.text.chat import Chat, Tool
from rimuru.text.escaping import split_thought
from rimuru.text.structured.arguments import Arguments, arguments_schema
from rimuru.text.structured.braced import BracedArguments
from rimuru.text.structured.lark import ANY_TEXT, Grammar, quoted
from rimuru.text.syntax import ANALYSIS_MARKERS, THINK_MARKERS, BracedSyntax, JsonSyntax, NamedSyntax, Syntax

Stage = Literal["undecided", "reasoning", "header", "answer"]  # where a prompt in Harmony leaves the model

_BLANK = r"/\n{1,2}/?"


def needs_grammar(chat: Chat) -> bool:
    """The prompt shows every tool, so a grammar must also keep the model from those that are excluded."""
    tools = chat.callable_tools
    is_narrowed = 0 < len(tools) < len(chat.tools) or any(tool.strict for tool in tools)
    return is_narrowed or chat.form is not None or chat.choice.mode == "required"


class Binding:
    """Writes one grammar."""

    def __init__(self, chat: Chat, marker_tokens: Mapping[str, int], prompt: str) -> None:
        self._chat, self._grammar = chat, Grammar(marker_tokens)
        self._written: str | None = None
        if chat.ending == "continue" and chat.form is not None and chat.choice.mode != "required":
            text = split_thought(chat.turns[-1].text)[3].lstrip()
            self._written = text if prompt[-1:].isspace() else text.rstrip()  # some templates trim it

    def in_tags(
        self, syntax: Syntax, is_reasoning: bool, closer: str = THINK_MARKERS[1]
    ) -> StructuredOutputsParams:
        """`closer` ends reasoning."""
        chat, grammar = self._chat, self._grammar
        awaited = [grammar.tokens[closer]] if is_reasoning and closer in grammar.tokens else None
        # A closer that is spelt out may end in the middle of a token, which only a grammar can follow.
        reasoning = f"{self._text_until(closer)} {_BLANK}" if is_reasoning and not awaited else ""
        if chat.form is not None and not chat.callable_tools and not reasoning:
            return replace(chat.form, after_tokens=awaited, written=self._written)
        options = [] if chat.form is None or chat.choice.mode == "required" else [grammar.answer(chat.form)]
        if chat.callable_tools:
            beginnings = self._beginnings(syntax)
            if chat.choice.mode == "required" or chat.form is not None:
                call = f"{grammar.literal(syntax.openers[0])} {beginnings[syntax.openers[0]]}"
                separator = "\n" if isinstance(syntax, JsonSyntax) else syntax.separator
                several = chat.choice.parallel and syntax.closer is not None
                options.append(f"{_BLANK} {grammar.repeated(call, separator, several)}")
            else:  # a marker that is only named, in backticks, begins no call
                calls = (f'{self._text_until(marker)} ({rest} | "`")' for marker, rest in beginnings.items())
                options.append(f"{grammar.rule(*calls)}* {ANY_TEXT}?")
        return self._form(f"{reasoning} {grammar.rule(*options)}", awaited)

    def in_harmony(self, stage: Stage) -> StructuredOutputsParams | None:
        """One message: a call, or the final answer."""
        chat, grammar = self._chat, self._grammar
        if stage == "answer" and chat.choice.mode != "required":
            return chat.form and replace(chat.form, written=self._written)
        messages = [
            grammar.literal(f"commentary to=functions.{tool.name} <|constrain|>json<|message|>")
            + f" {Arguments(grammar, tool).as_json()}"
            for tool in chat.callable_tools
        ]
        if chat.choice.mode != "required":
            answer = grammar.answer(chat.form) if chat.form else f"{ANY_TEXT}?"
            messages.append(f"{grammar.literal('final<|message|>')} {answer}")
        opener, closer = ANALYSIS_MARKERS
        anew = grammar.literal("<|start|>assistant")
        awaited = [grammar.tokens[closer]] if stage == "reasoning" and closer in grammar.tokens else None
        before = {
            "reasoning": anew if awaited else f"{self._text_until(closer)} {anew}",
            "header": "",
            "undecided": f"({grammar.literal(opener)} {self._text_until(closer)} {anew})?",
            "answer": f"{grammar.literal(closer)} {anew}",
        }
        return self._form(
            f"{before[stage]} {grammar.literal('<|channel|>')} {grammar.rule(*messages)}", awaited
        )

    def _beginnings(self, syntax: Syntax) -> dict[str, str]:
        """Each text at which the reader begins a call, and the rule for all that follows it."""
        grammar, tools = self._grammar, self._chat.callable_tools
        if isinstance(syntax, JsonSyntax):
            call = grammar.rule(*map(self._json_call, tools))
            if syntax.closer is None:
                rest = f'" "? "[" {grammar.repeated(call, ", ", self._chat.choice.parallel)} "]"'
            else:
                rest = f'"\\n" {call} "\\n" {grammar.literal(syntax.closer)}'
            return dict.fromkeys(syntax.openers, rest)
        if isinstance(syntax, BracedSyntax):
            calls = (
                f"{quoted(syntax.prefix + tool.name)} {BracedArguments(grammar, tool, syntax).rule()}"
                for tool in tools
            )
            return dict.fromkeys(syntax.openers, f"{grammar.rule(*calls)} {grammar.literal(syntax.closer)}")
        before, after = syntax.name
        parallel = self._chat.choice.parallel
        if isinstance(syntax, NamedSyntax):
            calls = (
                f"{grammar.literal(tool.name + after)} {Arguments(grammar, tool).as_json()}" for tool in tools
            )
            group = grammar.repeated(grammar.rule(*calls), syntax.end + syntax.separator + before, parallel)
        else:
            calls = (
                f"{quoted(tool.name + after)} {Arguments(grammar, tool).as_tags(syntax)}" for tool in tools
            )
            group = grammar.repeated(
                grammar.rule(*calls), syntax.end.rstrip() + before, syntax.grouped and parallel
            )
        named = f"{group} {grammar.literal(syntax.end + syntax.closer)}"
        unopened = {before.strip(): named} if before.strip() else {}
        return dict.fromkeys(syntax.openers, f"{grammar.literal(before)} {named}") | unopened

    def _json_call(self, tool: Tool) -> str:
        head = quoted(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {Arguments(self._grammar, tool).as_json()} "}}"'

    def _text_until(self, marker: str) -> str:
        """Free text never holds a marker that is a token."""
        spelt, rest = self._grammar.split_at_token(marker)
        if rest:
            text = self._grammar.terminal(f"{ANY_TEXT} {quoted(spelt)}") if spelt else f"{ANY_TEXT}?"
            return f"{text} {self._grammar.literal(rest)}"
        return self._grammar.rule(f"{ANY_TEXT} {quoted(marker)}", lazy=True)

    def _form(self, start: str, awaited: list[int] | None) -> WrittenGrammar:
        chat = self._chat
        strict = {
            tool.name: json.dumps(arguments_schema(tool)) for tool in chat.callable_tools if tool.strict
        }
        return WrittenGrammar(
            grammar=self._grammar.text(start),
            after_tokens=awaited,
            written=self._written,
            answer=chat.form.strict_schema if chat.form else None,
            arguments=strict,
            needs_call=chat.choice.mode == "required",
        )
