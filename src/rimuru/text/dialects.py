"""How a family of models wants tools and reasoning in its prompt, and how it writes them in a reply."""

import functools
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, StructuredOutputsParams
from rimuru.text.chat import Call, Chat, Turn, joined
from rimuru.text.cursor import Marks
from rimuru.text.escaping import END_THINK, THINK, Escaper, Verbatim, split_thought
from rimuru.text.fields import Json
from rimuru.text.parsing import Parser, Start, TagParser
from rimuru.text.probing import Habits
from rimuru.text.structured.binding import Binding, needs_grammar
from rimuru.text.syntax import GRANITE, HERMES, MISTRAL, JsonSyntax, Syntax
from rimuru.text.tokenizer import Tokenizer


class Exchange(NamedTuple):
    """A conversation's prompt, and how its reply is to be bound and read."""

    text: str  # escaped: for the tokenizer, and not for people
    form: StructuredOutputsParams | None
    new_parser: Callable[[], Parser] | None
    barred: tuple[int, ...] = ()  # the tokens that begin a call, where none may be made

    def bind(self, params: SamplingParams) -> SamplingParams:
        bound = replace(params, structured_outputs=self.form)
        if self.barred:
            bound.logit_bias = (params.logit_bias or {}) | dict.fromkeys(self.barred, -100.0)
        return bound


class Dialect(ABC):
    """Several threads may use one at once."""

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self.habits = Habits(tokenizer)
        added = tokenizer.vocabulary.added_ids
        self._marker_tokens = {marker: added[marker] for marker in markers if marker in added}

    @property
    def end_of_turn(self) -> int | str | None:
        """Unless it ends every reply already, or also stands inside one."""
        end = self.habits.end_of_turn
        return (
            None if end in (self._tokenizer.pretrained.eos_token_id, *self._marker_tokens.values()) else end
        )

    @abstractmethod
    def exchange(self, chat: Chat, defaults: Mapping[str, Any]) -> Exchange:
        """`defaults` are template variables, which the chat's own settings override."""

    def _variables(self, chat: Chat, defaults: Mapping[str, Any]) -> Json:
        variables = dict(defaults)
        if chat.effort is not None:
            variables["enable_thinking"] = chat.effort != "none"
            variables["reasoning_effort"] = self.habits.nearest_effort(chat.effort)
            if "low_effort" in self._tokenizer.template:  # Nemotron's only other level
                variables["low_effort"] = chat.effort in ("minimal", "low")
        return variables | dict(chat.variables)

    def _marks(self, markers: Sequence[str]) -> Marks:
        return Marks({marker: token for marker, token in self._marker_tokens.items() if marker in markers})


class TagDialect(Dialect):
    """For templates that show tools, earlier calls and their results themselves."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax,
        opening: str = f"{THINK}\n",
        closing: str = f"\n{END_THINK}\n\n",
    ) -> None:
        """`opening` is what the model writes to begin its reasoning, and `closing` to end it."""
        super().__init__(tokenizer, [THINK, END_THINK, *syntax.markers])
        self._syntax = syntax
        self._opening, self._closing = opening, closing
        self._may_think = THINK in tokenizer.template or END_THINK in tokenizer.template
        self._has_switch = "enable_thinking" in tokenizer.template

    def exchange(self, chat: Chat, defaults: Mapping[str, Any]) -> Exchange:
        variables = self._variables(chat, defaults)
        text = self._prefilled(chat, variables) or self._render(chat, variables)
        is_bound = needs_grammar(chat)
        start = self._start(text, chat)
        if start == "reasoning" and chat.ending == "ask" and variables.get("enable_thinking") is False:
            text, start = text + self._closing, "answer"  # this template has no switch
        if start == "undecided" and is_bound:
            # A grammar that waits for the end of reasoning would never bind a model that began none.
            thinks = self._has_switch and chat.ending == "ask" and variables.get("enable_thinking", True)
            text, start = (text + self._opening, "reasoning") if thinks else (text, "answer")
        binding = Binding(chat, self._marker_tokens, text)
        form = binding.in_tags(self._syntax, start == "reasoning") if is_bound else None
        openers = self._syntax.openers if chat.tools and not chat.callable_tools else ()
        barred = tuple(token for marker, token in self._marker_tokens.items() if marker in "".join(openers))
        if start == "answer" and not chat.callable_tools:
            return Exchange(text, form, None, barred=barred)
        marks = self._marks([THINK, END_THINK, *(self._syntax.markers if chat.tools else ())])
        new_parser = functools.partial(TagParser, chat, marks, self._syntax, start, is_bound)
        return Exchange(text, form, new_parser, barred=barred)

    def restore_openers(self, chat: Chat, defaults: Mapping[str, Any]) -> None:
        """To earlier replies as the model wrote them, after a prompt that had opened their reasoning.

        A closer within a line may be an answer's own text. It counts only for families that write it so, and
        only where this chat reasons.
        """

        @functools.cache
        def reasons() -> bool:
            asked = Chat(turns=[Turn("user", ["Say."])], variables=chat.variables)
            with suppress(RequestError):
                return self.exchange(asked, defaults).text.rstrip().endswith(THINK)
            return False

        for turn in chat.turns:
            if turn.role == "assistant" and not turn.reasoning and turn.parts:
                first = turn.parts[0]
                reasoning, closer, answer = (first if isinstance(first, str) else "").partition(END_THINK)
                if not closer or "think>" in reasoning:
                    continue
                if reasoning.endswith("\n") and answer.startswith("\n"):
                    is_own = self.habits.opens_reasoning or reasons()
                else:
                    is_own = self._opening == THINK and reasons()
                if is_own:
                    turn.parts = [f"{self._opening}{first}", *turn.parts[1:]]

    def _prefilled(self, chat: Chat, variables: Json) -> str | None:
        """Where the reply goes on from a think block, which the template would rewrite as history."""
        if chat.ending != "continue" or not self._may_think:
            return None
        last, escape = chat.turns[-1], self._tokenizer.escaper.escape
        opener, reasoning, closer, answer = split_thought(last.text)
        if not (chat.continues_reasoning or (opener and not last.reasoning)):
            return None
        asked = self._render(before_prefill(chat), variables | {"enable_thinking": True})
        is_open = asked.rstrip().endswith(THINK)
        if last.reasoning:
            return asked + ("" if is_open else self._opening) + escape(last.reasoning)
        before = asked.rpartition(THINK)[0] if is_open else asked
        return before + opener + escape(reasoning) + closer + escape(answer)

    def _render(self, chat: Chat, variables: Json) -> str:
        tools = [tool.declaration() for tool in chat.tools]
        return self._tokenizer.render(self._messages(chat), tools, variables, chat.ending)

    def _messages(self, chat: Chat) -> list[Json]:
        return [message_of(turn) for turn in chat.turns]

    def _start(self, prompt: str, chat: Chat) -> Start:
        """Read from the prompt itself, since no flag says what a template did with it."""
        if not self._may_think:
            return "answer"
        if chat.ending == "continue":
            return "reasoning" if chat.continues_reasoning else "answer"
        tail = prompt[-100:].rstrip()
        return "reasoning" if tail.endswith(THINK) else "answer" if tail.endswith(END_THINK) else "undecided"


class GraniteDialect(TagDialect):
    """Granite 3's template shows the tools, but of each message only the role and the content."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, GRANITE)

    def _messages(self, chat: Chat) -> list[Json]:
        return [
            {
                "role": "tool_response" if turn.role == "tool" else turn.role,
                "content": Verbatim(_with_calls(turn, GRANITE, self._tokenizer.escaper)),
            }
            for turn in chat.turns
        ]


class MistralDialect(TagDialect):
    """Its template takes only ids of nine letters and digits, and shows no content beside calls."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, MISTRAL)

    def _messages(self, chat: Chat) -> list[Json]:
        def short(call_id: str) -> str:
            return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

        return [
            message_of(
                replace(
                    turn,
                    calls=[call._replace(id=short(call.id)) for call in turn.calls],
                    call_id=short(turn.call_id),
                )
            )
            for turn in chat.turns
        ]


class PlainDialect(TagDialect):
    """For templates that know no tools. The system message teaches them, and results come from the user."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, HERMES)
        probe = [{"role": "system", "content": "Is this shown?"}, {"role": "user", "content": "Say."}]
        try:
            self._shows_system = probe[0]["content"] in tokenizer.render(probe, [], {}, "ask")
        except RequestError:
            self._shows_system = False

    def _render(self, chat: Chat, variables: Json) -> str:
        return self._tokenizer.render(self._messages(chat), [], variables, chat.ending)

    def _messages(self, chat: Chat) -> list[Json]:
        turns, escaper = chat.turns, self._tokenizer.escaper
        if chat.tools and turns[0].role != "system":
            turns = [Turn("system", []), *turns]
        groups: list[list[Turn]] = []  # each becomes one message, since such templates want roles in turn
        recast = ("tool",) if self._shows_system else ("tool", "system")
        for turn in turns:
            roles = (groups[-1][-1].role, turn.role) if groups else ()
            if any(role in recast for role in roles) and all(role in ("user", *recast) for role in roles):
                groups[-1].append(turn)
            else:
                groups.append([turn])
        messages: list[Json] = []
        for group in groups:
            role = "user" if group[0].role in recast else group[0].role
            texts = [_as_plain_text(turn, escaper) for turn in group]
            if chat.tools and not messages:
                texts.insert(1, _instructions(escaper.escape([tool.declaration() for tool in chat.tools])))
            message = message_of(replace(group[0], role=role, calls=[]))
            messages.append(message | {"content": Verbatim(joined(*texts))})
        return messages


def before_prefill(chat: Chat) -> Chat:
    """The conversation to which the last message is the reply."""
    return replace(chat, turns=chat.turns[:-1] or [Turn("user", [])], ending="ask")


def message_of(turn: Turn) -> Json:
    """As transformers' templates expect it."""
    message: Json = {"role": turn.role, "content": turn.text}
    if turn.name is not None:
        message["name"] = turn.name
    if turn.reasoning:
        message["reasoning_content"] = message["reasoning"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def _with_calls(turn: Turn, syntax: JsonSyntax, escaper: Escaper) -> str:
    """Escaped, but for the markup that is written here."""
    text = escaper.answer(turn.text) if turn.role == "assistant" else escaper.escape(turn.text)
    calls = [Call(*call) for call in escaper.escape(turn.calls)]
    return "\n".join(filter(None, [text, syntax.write(calls) if calls else ""]))


def _as_plain_text(turn: Turn, escaper: Escaper) -> str:
    text = _with_calls(turn, HERMES, escaper)
    return f"<tool_response>\n{text}\n</tool_response>" if turn.role == "tool" else text


def _instructions(declarations: Sequence[Json]) -> str:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in declarations)
    return (
        f"You have these tools, one on each line:\n{listed}\n\n"
        "To use one, write the following and stop. Its result will come back in <tool_response> tags.\n"
        '<tool_call>\n{"name": "the tool\'s name", "arguments": {"a parameter": "its value"}}\n</tool_call>'
    )
