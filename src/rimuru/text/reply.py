"""One request's reply: the engine's tokens as the text that a user sees."""

from collections.abc import Callable
from typing import NamedTuple

from rimuru.records import FinishReason, Logprobs, TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.text.detokenizer import Detokenizer
from rimuru.text.line_limits import LineLimits
from rimuru.text.parsing import Parser
from rimuru.text.prompts import Prompt
from rimuru.text.segments import TextSegment, text_of
from rimuru.text.stops import StopScanner
from rimuru.text.structured.verifier import Verifier
from rimuru.text.vocabulary import Vocabulary


class Piece(NamedTuple):
    """One token, and what it released, which may be nothing or include earlier tokens' text."""

    token: int
    segments: list[TextSegment]
    offset: int  # of the token's own text within all that was generated, in characters
    logprobs: Logprobs | None
    finish_reason: FinishReason | None

    @property
    def text(self) -> str:
        return text_of(self.segments, "content")


class Reading(NamedTuple):
    """How a request's tokens are to be read. By default they are all content."""

    new_parser: Callable[[], Parser] | None = None
    shown_tokens: frozenset[int] = frozenset()  # special tokens that count as their text
    include_stop: bool = False
    single_call: bool = False  # the first call ends the reply
    hides_reasoning: bool = False
    prompt_only: bool = False  # the engine must make one token, which nobody sees
    new_line_limits: Callable[[], LineLimits] | None = None


class Reply:
    """Stop strings apply to content alone."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Prompt, params: SamplingParams, reading: Reading
    ) -> None:
        self._vocabulary = vocabulary
        self._reading = reading
        self._detokenizer = Detokenizer(vocabulary, () if prompt.is_chat else prompt.tokens)
        self._parser = reading.new_parser() if reading.new_parser else None
        self._marks = self._parser.marks.of_token if self._parser else {}
        self._lines = reading.new_line_limits() if reading.new_line_limits else None
        self._stops = StopScanner(params.stop_strings)
        self._params, self._end_of_turn = params, prompt.end_of_turn
        form = params.structured_outputs
        self.verifier = Verifier(form) if form and Verifier.is_needed(form) else None
        self._length = 0
        self.tokens = 0
        self.reasoning_tokens = 0
        self.calls = 0  # that are complete
        self.fills_context = False
        self._has_broken_call = False

    @property
    def stop_string(self) -> str | None:
        return None if self._stops.found == self._end_of_turn else self._stops.found

    def streamed_reason(self, reason: FinishReason | None) -> FinishReason | None:
        """A stream cannot take back a call that it has begun. Clients know not to run one that is cut off."""
        return "length" if reason and self._has_broken_call else reason

    def add(self, event: TokenEvent) -> Piece:
        """If the piece has a finish reason and the event has none, the caller aborts the request."""
        if self._reading.prompt_only:
            return Piece(event.token, [], 0, None, "length")
        reason = event.finish_reason
        self.tokens += 1
        self.fills_context = reason == "length" and self.tokens != self._params.max_tokens
        decoded = self._decode(event)
        if self._lines is not None:
            decoded = self._lines.add(decoded)
            reason = "length" if self._lines.is_reached else reason
        offset = self._length
        if self._parser is None:
            parsed = [TextSegment("content", decoded)]
        else:
            parsed = self._parser.add(decoded, reason)
            self.reasoning_tokens += self._parser.is_reasoning
            decoded = self._parser.marks.spell(decoded)
        self._length += len(decoded)
        segments = []
        for segment in parsed:
            if segment.kind == "content":
                segments.append(TextSegment("content", self._scan(segment.text)))
            elif not (segment.kind == "reasoning" and self._reading.hides_reasoning):
                segments += [TextSegment("content", self._stops.flush()), segment]
                self.calls += segment.kind == "call_end"
                self._has_broken_call |= segment.kind == "broken"
            if self._stops.found is not None or (self.calls and self._reading.single_call):
                reason = "stop"
                break
        if reason is not None:
            segments.append(TextSegment("content", self._stops.flush()))
        if self.verifier:
            self.verifier.add(event.token, segments)
        return Piece(event.token, [each for each in segments if each.text], offset, event.logprobs, reason)

    def _decode(self, event: TokenEvent) -> str:
        if event.finish_reason == "stop" and not self._reading.include_stop:
            return self._detokenizer.flush()
        if event.token in self._marks or event.token in self._reading.shown_tokens:
            text = self._detokenizer.flush() + (
                self._marks.get(event.token) or self._vocabulary.label(event.token)
            )
            self._detokenizer = Detokenizer(self._vocabulary, [event.token])
            return text
        text = self._detokenizer.add(event.token)
        return text if event.finish_reason is None else text + self._detokenizer.flush()

    def _scan(self, text: str) -> str:
        text = self._stops.add(text, may_stop=self.tokens > self._params.min_tokens)
        return text + (self._stops.found or "") if self._reading.include_stop else text
