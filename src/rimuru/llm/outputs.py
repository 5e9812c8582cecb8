"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass
from typing import Literal, Self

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
    finish_reason: FinishReason | Literal["error"] | None
    stop_reason: str | int | None  # the stop string or stop token that ended it, or the error's message

    @classmethod
    def from_pieces(
        cls, index: int, pieces: list[Piece], stop_reason: str | int | None, vocabulary: Vocabulary
    ) -> Self:
        """Pieces that come to no end were cut short by an error."""
        scored = [(piece.token, piece.logprobs) for piece in pieces if piece.logprobs is not None]
        return cls(
            index=index,
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token for piece in pieces],
            cumulative_logprob=sum(logprobs.chosen for _, logprobs in scored) if scored else None,
            logprobs=[_by_token(token, logprobs, vocabulary) for token, logprobs in scored] or None,
            finish_reason=(pieces[-1].finish_reason if pieces else None) or "error",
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
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


def prompt_tables(
    prompt: list[int], logprobs: list[Logprobs | None], vocabulary: Vocabulary
) -> list[dict[int, Logprob] | None]:
    return [each and _by_token(token, each, vocabulary) for token, each in zip(prompt, logprobs, strict=True)]


def _by_token(chosen: int, logprobs: Logprobs, vocabulary: Vocabulary) -> dict[int, Logprob]:
    table = {chosen: Logprob(logprobs.chosen, logprobs.rank, vocabulary.label(chosen))}
    for rank, (token, logprob) in enumerate(logprobs.top, start=1):
        table.setdefault(token, Logprob(logprob, rank, vocabulary.label(token)))
    return table
