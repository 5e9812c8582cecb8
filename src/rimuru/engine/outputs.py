"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass
from typing import Self

from rimuru.records import FinishReason, Logprobs
from rimuru.text.reply import Piece
from rimuru.text.vocabulary import Vocabulary


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself first, then the likeliest
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string, or the one of `stop_token_ids`, that ended it

    @classmethod
    def from_pieces(cls, pieces: list[Piece], stop_reason: str | int | None, vocabulary: Vocabulary) -> Self:
        scored = [(piece.token, piece.logprobs) for piece in pieces if piece.logprobs is not None]
        return cls(
            index=0,
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token for piece in pieces],
            cumulative_logprob=sum(logprobs.chosen for _, logprobs in scored) if scored else None,
            logprobs=[_by_token(token, logprobs, vocabulary) for token, logprobs in scored] or None,
            finish_reason=pieces[-1].finish_reason,
            stop_reason=stop_reason,
        )


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0  # of the prompt


def _by_token(chosen: int, logprobs: Logprobs, vocabulary: Vocabulary) -> dict[int, Logprob]:
    table = {chosen: Logprob(logprobs.chosen, logprobs.rank, vocabulary.label(chosen))}
    for rank, (token, logprob) in enumerate(logprobs.top, start=1):
        table.setdefault(token, Logprob(logprob, rank, vocabulary.label(token)))
    return table
