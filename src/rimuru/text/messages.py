"""Checks a conversation in OpenAI's form, and reduces it to what chat templates expect."""

import reprlib
from collections.abc import Mapping

from rimuru.errors import RequestError
from rimuru.sampling import refusal

MAX_MESSAGES = 10_000

# Templates that do not know "developer" drop such a message without a word.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def plain_messages(messages: object) -> list[dict[str, str]]:
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise refusal("messages", messages, f"a list of 1 to {MAX_MESSAGES} messages")
    return [_plain_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _plain_message(where: str, message: object) -> dict[str, str]:
    if not isinstance(message, Mapping):
        raise refusal(where, message, "an object with a role and content")
    role, content, name = message.get("role"), message.get("content"), message.get("name")
    if not isinstance(role, str) or role not in _ROLES:
        raise refusal(f"{where}.role", role, f"one of {', '.join(_ROLES)}")
    for field, value in message.items():
        # Clients send a reply back with every field of their own message type, most of them empty.
        if field not in ("role", "content", "name") and value not in (None, [], ""):
            raise RequestError(
                f"{where} has the field {reprlib.repr(field)}, which is not supported: leave it out",
                param=where,
            )
    if content is None and role == "assistant":
        content = ""
    plain = {"role": _ROLES[role], "content": _text(f"{where}.content", content)}
    if name is not None:
        if not isinstance(name, str):
            raise refusal(f"{where}.name", name, "a string")
        plain["name"] = name
    return plain


def _text(where: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise refusal(where, content, "a string or a list of text parts")
    for part in content:
        if not (
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        ):
            raise refusal(where, part, 'text parts only, each as {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)
