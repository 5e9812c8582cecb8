"""What a chat template does, found by rendering small conversations with it."""

import functools
import re
from typing import Any, get_args

from rimuru.errors import RequestError
from rimuru.text.chat import Effort
from rimuru.text.escaping import THINK
from rimuru.text.tokenizer import Tokenizer

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_ASKED = {"role": "user", "content": "Is it so?"}
_ANSWERED = {"role": "assistant", "content": "It is so."}


class Habits:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def nearest_effort(self, effort: Effort) -> Effort:
        """Of the levels that the template tells apart. Of two that are as near, the higher."""
        levels = [level for level in reversed(self._efforts) if level != "none" or effort == "none"]
        return min(
            levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)), default=effort
        )

    @functools.cached_property
    def end_of_turn(self) -> int | str | None:
        """The token after an answer, or the tag where it is no token. It may be the next turn's opener."""
        for messages in ([_ASKED, _ANSWERED], [_ASKED, _ANSWERED, _ASKED]):
            if after := (self._render(messages, "none") or "").partition(_ANSWERED["content"])[2].strip():
                added = self._tokenizer.vocabulary.added_ids
                if found := [token for token in added if after.startswith(token)]:
                    return added[max(found, key=len)]
                return tag[0] if (tag := re.match(r"<[^<>\s]{1,64}>", after)) else None
        return None

    @functools.cached_property
    def opens_reasoning(self) -> bool:
        return (self._render([_ASKED], "ask") or "").rstrip().endswith(THINK)

    @functools.cached_property
    def _efforts(self) -> list[Effort]:
        def prompt(level: str) -> str | None:
            return self._render([_ASKED], "ask", enable_thinking=True, reasoning_effort=level)

        if (unknown := prompt("unknown")) is None:
            return [level for level in _EFFORTS if prompt(level) is not None]
        named = [level for level in _EFFORTS if re.search(f"[\"']{level}[\"']", self._tokenizer.template)]
        if any(prompt(level) == unknown for level in named) and len(set(map(prompt, named))) > 1:
            return named
        # It prints whatever it is given, or has an unnamed level below those that it names.
        return [level for level in _EFFORTS if level in (*named, "low", "medium", "high")]

    def _render(self, messages: list[dict[str, Any]], ending: str, **variables: Any) -> str | None:
        try:
            return self._tokenizer.render(messages, [], variables, ending)
        except RequestError:
            return None
