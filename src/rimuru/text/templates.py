"""Renders chat templates in worker processes.

Jinja's sandbox keeps a template from files and code, but not from `10 ** 10 ** 10`, and a thread cannot be
stopped. A process can be, and it does not hold up the server's streams while it works.
"""

import pickle
from collections.abc import Mapping
from typing import Any

from rimuru.text import template_worker
from rimuru.text.fields import Json
from rimuru.text.workers import OutOfTime, Workers
from rimuru.utils.units import MIB, format_size

MAX_RENDER_SECONDS = 10.0  # of CPU time
MAX_RENDER_BYTES = 512 * MIB
MAX_RENDERED_CHARACTERS = 1 << 26

_workers = Workers(template_worker.__file__, str(MAX_RENDER_BYTES))
_CONTINUE_HERE = "CONTINUE_FINAL_MESSAGE_HERE"


class TemplateFailure(Exception):
    """The message is the cause alone."""


class _Refusal(TemplateFailure):
    """The template itself raised."""


def check_syntax(source: str) -> None:
    _run(source, None)


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return _run(source, dict(variables))
    except _Refusal:
        if (usual := _in_usual_order(variables["messages"])) == variables["messages"]:
            raise
    return _run(source, {**variables, "messages": usual})


def render_unfinished(source: str, variables: Mapping[str, Any]) -> str:
    """The text up to the end of the last message's content, without whatever would close it."""
    *earlier, last = variables["messages"]
    messages = [*earlier, last | {"content": last["content"] + _CONTINUE_HERE}]
    text, mark, _ = render(source, {**variables, "messages": messages}).rpartition(_CONTINUE_HERE)
    if not mark:
        raise TemplateFailure("it does not show the last message, which therefore cannot be continued")
    return text


def _run(source: str, variables: dict[str, Any] | None) -> str:
    try:
        job = pickle.dumps((MAX_RENDER_SECONDS, source, variables, MAX_RENDERED_CHARACTERS))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise TemplateFailure(f"its variables must be plain data ({error})") from None
    try:
        answer = _workers.ask(job)
    except OutOfTime:
        raise TemplateFailure(
            f"they take over {MAX_RENDER_SECONDS:g} s to render, so send fewer, "
            "or give another --chat-template"
        ) from None
    outcome, text = answer[:1], answer[1:].decode(errors="surrogatepass")
    if outcome == template_worker.TOO_LARGE:
        raise TemplateFailure(
            f"it takes over {format_size(MAX_RENDER_BYTES)} or writes over {MAX_RENDERED_CHARACTERS} "
            "characters, so send less, or give another --chat-template"
        )
    if outcome == template_worker.FAILED:
        raise _Refusal(text)
    return text


def _in_usual_order(messages: list[Json]) -> list[Json]:
    """The protocols allow messages in any order, and some templates only in this one.

    The user speaks first, the user and the assistant take turns, and each result follows a call.
    """
    ordered: list[Json] = []
    for message in messages:
        last = ordered[-1] if ordered else {"role": "system"}
        is_in_loop = last["role"] == "tool" or "tool_calls" in last
        if message["role"] == "tool" and not is_in_loop:
            message = _said("user", f"The result of a tool:\n{message['content']}")
        if message["role"] == last["role"] == "user":
            message = ordered.pop() | {"content": f"{last['content']}\n\n{message['content']}"}
        elif message["role"] == "user" and last["role"] == "tool":
            ordered.append(_said("assistant", ""))
        elif message["role"] == "assistant" and last["role"] != "user" and not is_in_loop:
            ordered.append(_said("user", ""))
        ordered.append(message)
    return [*ordered, _said("user", "")] if ordered[-1]["role"] == "system" else ordered


def _said(role: str, text: str) -> Json:
    return {"role": role, "content": text}
