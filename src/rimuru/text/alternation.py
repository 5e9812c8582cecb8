"""The protocols allow messages in any order, and some templates only in the usual one."""

from rimuru.text.fields import Json


def in_usual_order(messages: list[Json]) -> list[Json]:
    """The user speaks first, the user and the assistant take turns, and each result follows a call."""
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
