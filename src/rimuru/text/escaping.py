"""Keeps a conversation's text from being read as markup, by the tokenizer or by the template."""

import re
import secrets
from collections import UserString, defaultdict
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from rimuru.text.infill import find_infill_tokens

THINK, END_THINK = "<think>", "</think>"
# Templates search messages for these, whether or not they are tokens.
_TAGS = (THINK, END_THINK, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_LEADING_THOUGHT = re.compile(rf"(\s*{THINK})(.*?)({END_THINK}|\Z)(.*)", re.DOTALL)


class Verbatim(str):
    """Text whose markup is meant."""


def split_thought(text: str) -> tuple[str, ...]:
    """A leading think block's opener, reasoning and closer, and the rest. Any of them may be empty."""
    return match.groups() if (match := _LEADING_THOUGHT.match(text)) else ("", "", "", text)


class Escaper:
    """Breaks each piece of markup with a mark, which the tokenizer takes out again.

    Added tokens are matched before that step, so a broken one is tokenised as the text that it spells.
    """

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        # Nobody can send them by chance, and a template's filters leave digits alone.
        self._mark, self._late_mark = (f"{secrets.randbits(64):020}" for _ in range(2))
        backend.normalizer = _before(backend.normalizer, normalizers.Replace(self._mark, ""), normalizers)
        marks = dict.fromkeys(_TAGS, self._mark)
        tokens = {added.content: added for added in backend.get_added_tokens_decoder().values()}
        infill = find_infill_tokens(tokens)
        markers = infill.known(tokens) if infill else []
        for added in tokens.values():
            if added.special or added.content in markers or _is_markup(added.content, template):
                marks[added.content] = self._late_mark if added.normalized else self._mark
        if self._late_mark in marks.values():  # some tokens are matched only after the normaliser has run
            remover = pre_tokenizers.Split(self._late_mark, "removed")
            backend.pre_tokenizer = _before(backend.pre_tokenizer, remover, pre_tokenizers)
        self._marks = marks
        # A model may have a thousand tokens, so they are found by their first or last characters.
        self._by_start: dict[str, list[str]] = defaultdict(list)
        self._beginnings: dict[str, dict[str, str]] = defaultdict(dict)
        self._tag_names: dict[str, str] = {}
        for token, mark in marks.items():
            self._by_start[token[:2]].append(token)
            for end in range(1, len(token)) if not token[0].isalnum() else ():
                if self._beginnings[token[end - 1]].get(token[:end]) != self._late_mark:
                    self._beginnings[token[end - 1]][token[:end]] = mark
            if token.startswith("<"):
                self._tag_names[token[1:].partition(">")[0].removeprefix("/")] = mark

    def escape(self, value: Any) -> Any:
        """Of every string in a JSON value."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(inner) for inner in value]
        if isinstance(value, Verbatim):
            return str(value)
        if isinstance(value, UserString):
            return UserString(self._text(value.data))
        return self._text(value) if isinstance(value, str) else value

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Its keys and its role are ours, and templates make tokens of them."""
        if message["role"] == "assistant" and type(message["content"]) is str and "reasoning" not in message:
            message = message | {"content": self.answer(message["content"])}
        return {key: value if key == "role" else self.escape(value) for key, value in message.items()}

    def answer(self, text: str) -> Verbatim:
        """An assistant's text, of which only a leading think block is markup."""
        opener, reasoning, closer, rest = split_thought(text)
        if not closer:
            return Verbatim(self._text(text))
        return Verbatim(opener + self._text(reasoning) + closer + self._text(rest))

    def disguised(self, text: str) -> str:
        """The same to the tokenizer, but equal to nothing that a template compares it with."""
        return text + self._mark

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "").replace(self._late_mark, "")

    def _text(self, text: str) -> str:
        for start, tokens in self._by_start.items():
            for token in tokens if start in text else ():
                text = text.replace(token, token[0] + self._marks[token] + token[1:])
        # A template may trim the text, and then write the rest of a token after it, or brackets around it.
        body = text.rstrip()
        beginnings = self._beginnings.get(body[-1:], {})
        if marks := {mark for beginning, mark in beginnings.items() if body.endswith(beginning)}:
            text = body + "".join(sorted(marks)) + text[len(body) :]
        name = text.partition(">")[0].removeprefix("/")
        return self._tag_names.get(name, "") + text


def _is_markup(token: str, template: str) -> bool:
    """Of an added token that is not special. Others, such as runs of spaces, are part of ordinary text."""
    return (
        token in _TAGS
        or token.startswith(("<|", "<\N{FULLWIDTH VERTICAL LINE}"))
        or (token in template and bool(re.match(r"[^\w\s].", token)))
    )


def _before(own: Any, step: Any, kind: Any) -> Any:
    """`kind` is the module of tokenizers from which both steps come."""
    steps = [*own] if isinstance(own, kind.Sequence) else [] if own is None else [own]
    return kind.Sequence([step, *steps])
