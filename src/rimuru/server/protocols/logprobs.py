"""Log-probabilities in the shapes of OpenAI's two completion formats, and of vLLM's `prompt_logprobs`.

A token's alternatives take kilobytes as objects, so `to_json` is given a function that makes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rimuru.records import Logprobs
from rimuru.text.fields import Json
from rimuru.text.reply import Piece
from rimuru.text.vocabulary import Vocabulary

_LEAST = -9999.0  # JSON has no infinity

Deferred = Callable[[], Json]


class Scored(NamedTuple):
    token: int
    offset: int  # in the choice's text
    logprobs: Logprobs | None  # None for a prompt's first token


def completion_logprobs(vocabulary: Vocabulary, tokens: Sequence[Scored]) -> Json:
    label = vocabulary.label

    def top(token: int, scores: Logprobs) -> Json:
        return {label(other): max(_LEAST, score) for other, score in (*scores.top, (token, scores.chosen))}

    return {
        "tokens": [label(each.token) for each in tokens],
        "token_logprobs": [scores and max(_LEAST, scores.chosen) for _, _, scores in tokens],
        "top_logprobs": [scores and partial(top, token, scores) for token, _, scores in tokens],
        "text_offset": [each.offset for each in tokens],
    }


def chat_logprobs(vocabulary: Vocabulary, pieces: Sequence[Piece]) -> list[Deferred]:
    """The Responses API has this shape too."""

    def entry(token: int, logprob: float) -> Json:
        raw = vocabulary.raw_bytes(token)
        return {"token": vocabulary.label(token), "logprob": max(_LEAST, logprob), "bytes": list(raw)}

    def entries(token: int, scores: Logprobs) -> Json:
        return {**entry(token, scores.chosen), "top_logprobs": [entry(*other) for other in scores.top]}

    return [partial(entries, piece.token, piece.logprobs) for piece in pieces if piece.logprobs is not None]


def prompt_logprobs(
    vocabulary: Vocabulary, tokens: list[int], logprobs: list[Logprobs | None]
) -> list[Deferred | None]:
    def entries(token: int, scores: Logprobs) -> Json:
        ranked = [(other, score, rank) for rank, (other, score) in enumerate(scores.top, start=1)]
        return {
            str(each): {"logprob": max(_LEAST, score), "rank": rank, "decoded_token": vocabulary.label(each)}
            for each, score, rank in ((token, scores.chosen, scores.rank), *ranked)
        }

    return [
        scores and partial(entries, token, scores) for token, scores in zip(tokens, logprobs, strict=True)
    ]
