"""Writes replies in OpenAI's two completion formats, whole or as chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from rimuru.text.reply import Piece
from rimuru.text.vocabulary import Vocabulary

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def _to_json(body: Json) -> bytes:
    """In ASCII, because some clients split a stream into lines at U+2028 and its kin too."""
    return json.dumps(body, separators=(",", ":")).encode()


def event(body: Json) -> bytes:
    return b"data: " + _to_json(body) + b"\n\n"


class Format(ABC):
    """One for each request."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model_name: str, vocabulary: Vocabulary, include_usage: bool) -> None:
        self._vocabulary = vocabulary
        self._include_usage = include_usage
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        if include_usage:
            self._head["usage"] = None

    def whole(self, replies: list[list[Piece]], usage: Json) -> bytes:
        choices = [
            self._choice(index, self._whole_text("".join(piece.text for piece in pieces)), pieces)
            for index, pieces in enumerate(replies)
        ]
        return _to_json({**self._head, "object": self.WHOLE_OBJECT, "choices": choices, "usage": usage})

    def chunk(self, index: int, piece: Piece) -> bytes:
        return event(
            {**self._head, "choices": [self._choice(index, self._chunk_text(index, piece), [piece])]}
        )

    def ending(self, usage: Json) -> bytes:
        totals = event({**self._head, "choices": [], "usage": usage}) if self._include_usage else b""
        return totals + DONE

    def _choice(self, index: int, text: Json, pieces: list[Piece]) -> Json:
        logprobs = None if pieces[0].logprobs is None else self._logprobs(pieces)
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, index: int, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: list[Piece]) -> Json: ...


class CompletionFormat(Format):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, index: int, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        label = self._vocabulary.label
        scores = [_scores(piece) for piece in pieces]
        return {
            "tokens": [label(piece.token) for piece in pieces],
            "token_logprobs": [chosen[1] for chosen, _ in scores],
            "top_logprobs": [
                {label(token): score for token, score in (*top, chosen)} for chosen, top in scores
            ],
            "text_offset": [piece.offset for piece in pieces],
        }


class ChatFormat(Format):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model_name: str, vocabulary: Vocabulary, include_usage: bool) -> None:
        super().__init__(model_name, vocabulary, include_usage)
        self._begun: set[int] = set()

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, index: int, piece: Piece) -> Json:
        """The role comes with the first token: clients time any chunk as a token."""
        if index in self._begun:
            return {"delta": {"content": piece.text}}
        self._begun.add(index)
        return {"delta": {"role": "assistant", "content": piece.text}}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        content = [
            {**self._entry(*chosen), "top_logprobs": [self._entry(*other) for other in top]}
            for chosen, top in map(_scores, pieces)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._vocabulary.raw_bytes(token)
        return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": list(raw)}


def _scores(piece: Piece) -> tuple[tuple[int, float], list[tuple[int, float]]]:
    """(token, log-probability) of the chosen token, and of the likeliest."""
    assert piece.logprobs is not None
    pairs = [(piece.token, piece.logprobs.chosen), *piece.logprobs.top]
    chosen, *top = ((token, max(_LEAST_LOGPROB, logprob)) for token, logprob in pairs)
    return chosen, top
