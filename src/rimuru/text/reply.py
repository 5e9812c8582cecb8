"""One request's reply: the engine's tokens as the text that a user sees."""

from typing import NamedTuple

from rimuru.records import FinishReason, Logprobs, TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.text.detokenizer import Detokenizer
from rimuru.text.prompts import Prompt
from rimuru.text.stops import StopScanner
from rimuru.text.vocabulary import Vocabulary


class Piece(NamedTuple):
    """One token, and the text that it released, which may be none or include earlier tokens'."""

    token: int
    text: str
    offset: int  # of the token's own text within the reply, in characters
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class Reply:
    def __init__(self, vocabulary: Vocabulary, prompt: Prompt, params: SamplingParams) -> None:
        self._detokenizer = Detokenizer(vocabulary, () if prompt.is_chat else prompt.tokens)
        self._stops = StopScanner(params.stop_strings)
        self._length = 0

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def add(self, event: TokenEvent) -> Piece:
        """If the piece has a finish reason and the event has none, the caller aborts the request."""
        reason = event.finish_reason
        decoded = "" if reason == "stop" else self._detokenizer.add(event.token)
        if reason is not None:
            decoded += self._detokenizer.flush()
        offset, self._length = self._length, self._length + len(decoded)
        text = self._stops.add(decoded)
        if self._stops.found is not None:
            reason = "stop"
        elif reason is not None:
            text += self._stops.held
        return Piece(event.token, text, offset, event.logprobs, reason)
