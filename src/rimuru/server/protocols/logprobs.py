"""Log-probabilities in the shapes of OpenAI's two completion formats, and of vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from typing import NamedTuple

from rimuru.records import Logprobs
from rimuru.text.fields import Json
from rimuru.text.reply import Piece
from rimuru.text.vocabulary import Vocabulary

_LEAST = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    token: int
    offset: int  # in the choice's text
    logprobs: Logprobs | None  # None for a prompt's first token


def completion_logprobs(vocabulary: Vocabulary, tokens: Sequence[Scored]) -> Json:
    label = vocabulary.label
    return {
        "tokens": [label(each.token) for each in tokens],
        "token_logprobs": [scores and max(_LEAST, scores.chosen) for _, _, scores in tokens],
        "top_logprobs": [
            scores
            and {label(other): max(_LEAST, score) for other, score in (*scores.top, (token, scores.chosen))}
            for token, _, scores in tokens
        ],
        "text_offset": [each.offset for each in tokens],
    }


def chat_logprobs(vocabulary: Vocabulary, pieces: Sequence[Piece]) -> list[Json]:
    """The Responses API has this shape too."""

    def entry(token: int, logprob: float) -> Json:
        raw = vocabulary.raw_bytes(token)
        return {"token": vocabulary.label(token), "logprob": max(_LEAST, logprob), "bytes": list(raw)}

    return [
        {**entry(piece.token, scores.chosen), "top_logprobs": [entry(*other) for other in scores.top]}
        for piece in pieces
        if (scores := piece.logprobs) is not None
    ]


def prompt_logprobs(
    vocabulary: Vocabulary, tokens: list[int], logprobs: list[Logprobs | None]
) -> list[Json | None]:
    def entries(token: int, scores: Logprobs) -> Json:
        ranked = [(other, score, rank) for rank, (other, score) in enumerate(scores.top, start=1)]
        return {
            str(each): {"logprob": max(_LEAST, score), "rank": rank, "decoded_token": vocabulary.label(each)}
            for each, score, rank in ((token, scores.chosen, scores.rank), *ranked)
        }

    return [scores and entries(token, scores) for token, scores in zip(tokens, logprobs, strict=True)]
