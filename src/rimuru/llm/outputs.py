"""Makes `LLM`'s results from the pieces of replies."""

from rimuru.outputs import CompletionOutput, Logprob
from rimuru.records import Logprobs
from rimuru.text.reply import Piece
from rimuru.text.vocabulary import Vocabulary


def completion_output(
    index: int, pieces: list[Piece], stop_reason: str | int | None, vocabulary: Vocabulary
) -> CompletionOutput:
    """Pieces that come to no end were cut short by an error."""
    scored = [(piece.token, piece.logprobs) for piece in pieces if piece.logprobs is not None]
    return CompletionOutput(
        index=index,
        text="".join(piece.text for piece in pieces),
        token_ids=[piece.token for piece in pieces],
        cumulative_logprob=sum(logprobs.chosen for _, logprobs in scored) if scored else None,
        logprobs=[_by_token(token, logprobs, vocabulary) for token, logprobs in scored] or None,
        finish_reason=(pieces[-1].finish_reason if pieces else None) or "error",
        stop_reason=stop_reason,
    )


def prompt_tables(
    prompt: list[int], logprobs: list[Logprobs | None], vocabulary: Vocabulary
) -> list[dict[int, Logprob] | None]:
    return [each and _by_token(token, each, vocabulary) for token, each in zip(prompt, logprobs, strict=True)]


def _by_token(chosen: int, logprobs: Logprobs, vocabulary: Vocabulary) -> dict[int, Logprob]:
    table = {chosen: Logprob(logprobs.chosen, logprobs.rank, vocabulary.label(chosen))}
    for rank, (token, logprob) in enumerate(logprobs.top, start=1):
        table.setdefault(token, Logprob(logprob, rank, vocabulary.label(token)))
    return table
