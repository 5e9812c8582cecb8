"""Keeps a conversation's text from being read as the model's special tokens."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import normalizers


class Verbatim(str):
    """Text whose special tokens are meant."""


class Escaper:
    """Breaks each special token with a mark, which the tokenizer's normaliser takes out again.

    Special tokens are matched before that step, so a broken one is tokenised as the text that it spells.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Nobody can send it by chance, and a template's filters leave digits alone.
        self._mark = f"{secrets.randbits(64):020}"
        own = backend.normalizer
        steps = [*own] if isinstance(own, normalizers.Sequence) else [] if own is None else [own]  # type: ignore[misc]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(self._mark, ""), *steps])
        self._by_start: dict[str, list[str]] = defaultdict(list)  # a model may have a thousand
        for added in backend.get_added_tokens_decoder().values():
            if added.special:
                self._by_start[added.content[:2]].append(added.content)

    def escape(self, value: Any) -> Any:
        """Of every string in a JSON value."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(inner) for inner in value]
        if isinstance(value, Verbatim):
            return str(value)
        if isinstance(value, str):
            for start, tokens in self._by_start.items():
                for token in tokens if start in value else ():
                    value = value.replace(token, token[0] + self._mark + token[1:])
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")
