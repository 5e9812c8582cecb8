"""Turns tokens into text as they come, never splitting a character."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from rimuru.text.vocabulary import Vocabulary

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8
_MAX_HELD = 32  # the stream decodes all that it holds again for every token


class Detokenizer:
    _stream: DecodeStream
    _context: list[int]  # the tokens of the text that was last returned
    _held: list[int]  # the tokens since then

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = ()) -> None:
        """`before` is what the text continues, which decides whether its first word has a space."""
        self._vocabulary = vocabulary
        self._restart(before)

    def add(self, token: int) -> str:
        # The stream would decode a run of textless tokens again at every step.
        if not self._vocabulary.has_text(token):
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._vocabulary.backend, token)
        except Exception:  # a stray fallback byte spoils the bytes before it, and the stream gives up
            text = self.flush()
            self._restart(self._held)
            return text
        if text is None:
            return "" if len(self._held) < _MAX_HELD else self._release()
        self._context, self._held = self._held, []
        return text

    def flush(self) -> str:
        """What is held back at the end: a cut-off character shows as U+FFFD."""
        before = self._vocabulary.decode(self._context)
        text = self._vocabulary.decode(self._context + self._held)
        return text[len(before) :] if text.startswith(before) else self._vocabulary.decode(self._held)

    def _release(self) -> str:
        """Gives up on a run of broken characters, but for its last tokens, which may begin a whole one."""
        decode, held = self._vocabulary.decode, self._held
        cuts = range(len(held) - 3, len(held) - _CONTEXT_TOKENS, -1)
        cut = next((at for at in cuts if decode(held[:at]) + decode(held[at:]) == decode(held)), cuts[0])
        self._held = held[:cut]
        text = self.flush()
        self._restart(self._held)
        return text + "".join(map(self.add, held[cut:]))

    def _restart(self, before: Sequence[int]) -> None:
        """The context must end on a whole character, or the stream would return its text as new."""
        tail = [token for token in before[-_CONTEXT_TOKENS:] if self._vocabulary.has_text(token)]
        endings = (tail[start:] for start in reversed(range(len(tail))))
        whole = (tokens for tokens in endings if not self._vocabulary.decode(tokens).endswith(_INCOMPLETE))
        self._context = next(whole, [])
        self._held = []
        self._stream = DecodeStream(self._context, skip_special_tokens=True)
