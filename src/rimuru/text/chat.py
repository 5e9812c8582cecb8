"""A conversation as every protocol is translated into it."""

import functools
import itertools
import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from rimuru.errors import RequestError
from rimuru.sampling import StructuredOutputsParams, refusal
from rimuru.text.escaping import split_thought
from rimuru.text.fields import Json
from rimuru.text.surrogates import mended, parse_json

logger = logging.getLogger(__name__)

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Of a prompt: for a new message, for more of the last one, or bare.
Ending = Literal["ask", "continue", "none"]

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,256}")
# Claude Code starts its system prompt with this line. It differs in every request, so no prefix would hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Media(NamedTuple):
    """A part that is not text."""

    kind: str
    source: object = None  # of an image: a URL, or from Python one of Pillow's, an array or a file's bytes


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json


@dataclass
class Turn:
    role: Role
    parts: list[str | Media]
    name: str | None = None
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # of the call that a tool's turn answers

    @property
    def text(self) -> str:
        return "\n".join(
            part if isinstance(part, str) else f"[{part.kind} omitted: this model reads only text]"
            for part in self.parts
        )

    @property
    def reasoning_and_answer(self) -> tuple[str, ...]:
        """Whether the reasoning came in its own field or as a leading think block."""
        return (self.reasoning, self.text) if self.reasoning else split_thought(self.text)[1::2]


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: Json | None
    strict: bool = False

    def declaration(self) -> Json:
        """As chat templates expect it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = None  # the tools that may be called, where those are not all
    parallel: bool = True


@dataclass(kw_only=True)
class Chat:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    choice: ToolChoice = field(default_factory=ToolChoice)
    effort: Effort | None = None  # None leaves it to the template
    form: StructuredOutputsParams | None = None  # of the answer, as opposed to reasoning and calls
    variables: Mapping[str, Any] = field(default_factory=dict)  # the template's
    ending: Ending = "ask"
    unanswered: list[Media] = field(init=False)  # a model that cannot read these must refuse the request
    has_system_image: bool = field(init=False)  # which no template can show

    def __post_init__(self) -> None:
        if len(self.turns) + sum(len(turn.calls) for turn in self.turns) > MAX_MESSAGES:
            raise RequestError(
                f"The conversation has over {MAX_MESSAGES} messages, calls and results: send fewer",
                "messages",
            )
        names = [tool.name for tool in self.tools]
        if len(names) > MAX_TOOLS:
            raise refusal("tools", names, f"at most {MAX_TOOLS} tools")
        for name in names:
            if not _TOOL_NAME.fullmatch(name) or names.count(name) > 1:
                raise refusal("tools", name, "distinct names of 1 to 256 letters, digits and _ . : / -")
        if unknown := set(self.choice.names or ()).difference(names):
            raise refusal("tool_choice", min(unknown), "the name of one of the request's tools")
        if self.choice.mode == "required" and not self.callable_tools:
            raise RequestError("tool_choice asks for a call, but names no tool: send tools", "tool_choice")
        is_continued = self.ending == "continue"
        self.unanswered = list(_new_media(self.turns[:-1] if is_continued else self.turns))
        system = (part for turn in self.turns if turn.role == "system" for part in turn.parts)
        self.has_system_image = any(isinstance(part, Media) and part.kind == "image" for part in system)
        self.turns = _with_one_system_turn(_with_results_in_order(self.turns))
        if not self.turns:
            raise RequestError("The conversation is empty: send at least one message", param="messages")
        if is_continued and self.turns[-1].calls:
            raise RequestError(
                "A message with tool calls cannot be continued: send their results", "messages"
            )

    @property
    def continues_reasoning(self) -> bool:
        """Whether the reply goes on with reasoning that the last message leaves unfinished."""
        if self.ending != "continue":
            return False
        last = self.turns[-1]
        opener, _, closer, _ = split_thought(last.text)
        return not last.text if last.reasoning else bool(opener and not closer)

    @property
    def callable_tools(self) -> list[Tool]:
        if self.choice.mode == "none":
            return []
        return [tool for tool in self.tools if self.choice.names is None or tool.name in self.choice.names]


def decode_arguments(where: str, text: str) -> Json:
    """The APIs carry a call's arguments as text, and templates want a mapping.

    A client cannot mend a call that was cut off, and sends it again with every later request.
    """
    try:
        arguments = parse_json(mended(text).encode()) if text.strip() else {}
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return arguments
    _log_unreadable(where)
    return {}


@functools.lru_cache(MAX_MESSAGES)  # once for each place
def _log_unreadable(where: str) -> None:
    logger.warning("In a request, %s is not a JSON object, so the model is shown {}", where)


def open_turn(turns: list[Turn], role: Role) -> Turn:
    """The last turn if it has this role, or else a new one: for protocols that send a turn in pieces."""
    if not turns or turns[-1].role != role:
        turns.append(Turn(role, []))
    return turns[-1]


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    """Most templates show no ids, so the model pairs calls and results by their order."""
    calls: list[Call] = []
    for is_assistant, group in itertools.groupby(turns, lambda turn: turn.role == "assistant"):
        run = list(group)
        if is_assistant:
            calls = [call for turn in run for call in turn.calls]
            yield from run
        elif calls:
            yield from _paired(calls, [turn for turn in run if turn.role == "tool"])
            yield from (turn for turn in run if turn.role != "tool")
        else:
            yield from run


def _paired(calls: list[Call], results: list[Turn]) -> list[Turn]:
    """A result whose id names no call takes the first place that is free."""
    places: dict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.id].append(place)
    placed: dict[int, Turn] = {}
    strays = []
    for result in results:
        if places[result.call_id]:
            placed[places[result.call_id].popleft()] = result
        else:
            strays.append(result)
    placed.update(zip((place for place in itertools.count() if place not in placed), strays, strict=False))
    return [
        placed.get(place) or Turn("tool", ["[no result]"], call_id=calls[place].id)
        for place in range(max(placed, default=-1) + 1)
    ]


def _with_one_system_turn(turns: Iterable[Turn]) -> list[Turn]:
    """Templates raise on a system message that is not the first, or drop it.

    Moving it to the front would change the prompt's start, so it joins a turn beside it.
    """
    groups: list[tuple[Turn, list[str], list[str]]] = []  # a turn, with the system texts before and after it
    waiting: list[str] = []  # for a turn to join, because the assistant spoke last
    for turn in turns:
        if turn.role != "system":
            if turn.role == "assistant" and waiting:
                groups.append((Turn("user", []), waiting, []))
                waiting = []
            groups.append((turn, waiting, []))
            waiting = []
            continue
        texts = [_BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in turn.parts]
        text = Turn("system", [part for part in texts if part]).text
        if not groups:
            groups.append((replace(turn, parts=[text]), [], []))
        elif text:
            (waiting if groups[-1][0].role == "assistant" else groups[-1][2]).append(text)
    if waiting:
        groups.append((Turn("user", []), waiting, []))
    return [_surrounded(*group) for group in groups]


def _surrounded(turn: Turn, before: list[str], after: list[str]) -> Turn:
    """Parts are joined by a newline, so an empty one makes a blank line."""
    parts: list[str | Media] = []
    for run in ([joined(*before)], turn.parts, [joined(*after)]):
        if any(run):
            parts += ["", *run] if parts else run
    return replace(turn, parts=parts) if before or after else turn


def _new_media(turns: list[Turn]) -> Iterator[Media]:
    """An older image has had its answer, and one from a tool is nothing that the user can take back."""
    for turn in itertools.takewhile(lambda turn: turn.role != "assistant", reversed(turns)):
        for part in turn.parts if turn.role != "tool" else ():
            if isinstance(part, Media):
                yield part
