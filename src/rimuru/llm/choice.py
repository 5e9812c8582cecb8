"""One reply of an `LLM`'s call: it gathers the engine's events, and gives the result in vLLM's form."""

import logging
from dataclasses import dataclass, field

from rimuru.engine.interface import SteppingEngine
from rimuru.errors import RequestError
from rimuru.outputs import CompletionOutput, Logprob, RequestOutput
from rimuru.records import INVALID_GRAMMAR, Logprobs, Refused, TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.text.prompts import Prompt
from rimuru.text.reply import Piece, Reply
from rimuru.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass
class Choice:
    prompt: Prompt
    params: SamplingParams
    reply: Reply
    pieces: list[Piece] = field(default_factory=list)
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None
    error: str | None = None

    def take(self, event: TokenEvent | Refused, engine: SteppingEngine) -> bool:
        """Returns whether the reply has finished."""
        if isinstance(event, Refused):
            if event.code == INVALID_GRAMMAR:
                raise RequestError(event.message, event.param, event.code)
            logger.warning("Reply %s ended with an error: %s", event.request_id, event.message)
            self.error = event.message
            return True
        self.prompt_logprobs = self.prompt_logprobs or event.prompt_logprobs
        piece = self.reply.add(event)
        self.pieces.append(piece)
        self.cached_tokens = event.cached_tokens
        if piece.finish_reason and not event.finish_reason:
            engine.abort(event.request_id)
        if piece.finish_reason == "stop" and self.reply.verifier:
            try:
                self.reply.verifier.verify()
            except RequestError as error:
                self.pieces[-1] = piece._replace(finish_reason=None)
                return self.take(Refused.of(event.request_id, error), engine)
        return piece.finish_reason is not None

    def output(self, index: int, vocabulary: Vocabulary) -> CompletionOutput:
        """Pieces that come to no end were cut short by an error."""
        pieces = self.pieces
        scored = [(piece.token, piece.logprobs) for piece in pieces if piece.logprobs is not None]
        return CompletionOutput(
            index=index,
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token for piece in pieces],
            cumulative_logprob=sum(logprobs.chosen for _, logprobs in scored) if scored else None,
            logprobs=[_by_token(token, logprobs, vocabulary) for token, logprobs in scored] or None,
            finish_reason=(pieces[-1].finish_reason if pieces else None) or "error",
            stop_reason=self._stop_reason(),
        )

    def _stop_reason(self) -> str | int | None:
        if self.error is not None:
            return self.error
        last = self.pieces[-1]
        by_token = last.finish_reason == "stop" and last.token in (self.params.stop_token_ids or ())
        return self.reply.stop_string or (
            last.token if by_token and last.token != self.prompt.end_of_turn else None
        )


def request_output(request_id: str, choices: list[Choice], vocabulary: Vocabulary) -> RequestOutput:
    first, tables = choices[0], None
    if first.prompt_logprobs is not None:
        scored = zip(first.prompt.tokens, first.prompt_logprobs, strict=True)
        tables = [each and _by_token(token, each, vocabulary) for token, each in scored]
    return RequestOutput(
        request_id,
        first.prompt.text,
        first.prompt.tokens,
        [choice.output(index, vocabulary) for index, choice in enumerate(choices)],
        num_cached_tokens=first.cached_tokens,
        prompt_logprobs=tables,
    )


def _by_token(chosen: int, logprobs: Logprobs, vocabulary: Vocabulary) -> dict[int, Logprob]:
    table = {chosen: Logprob(logprobs.chosen, logprobs.rank, vocabulary.label(chosen))}
    for rank, (token, logprob) in enumerate(logprobs.top, start=1):
        table.setdefault(token, Logprob(logprob, rank, vocabulary.label(token)))
    return table
