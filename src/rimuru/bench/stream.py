"""One streamed completion, as the client saw it."""

import json
import operator
from collections.abc import Sequence

from rimuru.bench.errors import BenchError
from rimuru.checkpoint.standin.source import word


class Stream:
    """`expected` is the whole right reply, where it is known. Times are `time.perf_counter`'s."""

    def __init__(self, prompt: list[int], max_tokens: int, expected: Sequence[int] | None) -> None:
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.sent = 0.0
        self.times: list[float] = []  # of the chunks that brought tokens
        self.done = False
        self.cached_tokens: int | None = None
        self._expected = None if expected is None else " ".join(map(word, expected))
        self._text = ""
        self._words: list[int] = []  # received up to each of `times`
        self._usage: int | None = None

    @property
    def ttft(self) -> float:
        return self.times[0] - self.sent

    @property
    def counts(self) -> Sequence[float]:
        """Tokens received up to each of `times`."""
        if self._expected is not None:
            return self._words
        # Real text does not show where its tokens end, so the total is spread over the chunks.
        return [self.max_tokens * (n + 1) / len(self.times) for n in range(len(self.times))]

    def receive(self, data: bytes, now: float) -> None:
        """Takes the data of one server-sent event."""
        if data == b"[DONE]":
            self._finish()
            return
        try:
            chunk = json.loads(data)
            if chunk.get("usage"):
                self._usage = chunk["usage"]["completion_tokens"]
                cached = (chunk["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
                self.cached_tokens = None if cached is None else operator.index(cached)
            for choice in chunk["choices"]:
                self._add(choice["text"], now)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BenchError(f"The server sent this instead of a token: {data[:500]!r}") from None

    def _add(self, text: str, now: float) -> None:
        if self._expected is None:
            self.times.append(now)
            return
        self._text = (self._text + text).lstrip()
        if not self._expected.startswith(self._text.rstrip()):
            raise self._wrong_token()
        words = self._text.count("t")  # each word has one
        if words > (self._words[-1] if self._words else 0):
            self._words.append(words)
            self.times.append(now)

    def _finish(self) -> None:
        if self._expected is not None and self._text.rstrip() != self._expected:
            raise self._wrong_token()
        if self._usage != self.max_tokens or not self.times:
            raise BenchError(
                f"A request for {self.max_tokens} tokens ended after {len(self.times)} chunks, and the "
                f"server counted {self._usage} tokens: it must honour ignore_eos and include_usage"
            )
        self.done = True

    def _wrong_token(self) -> BenchError:
        return wrong_token([*map(word, self.prompt)], self._text.split(), (self._expected or "").split())


def wrong_token(prompt: Sequence[str], got: Sequence[str], right: Sequence[str]) -> BenchError:
    """Each is a list of a stand-in's words."""
    got, right = [*got, "<end>"], [*right, "<end>"]
    index = next((n for n, pair in enumerate(zip(got, right, strict=False)) if pair[0] != pair[1]), 0)
    return BenchError(
        f"WRONG TOKEN: after a prompt of {len(prompt)} tokens that ends in {prompt[-1]}, "
        f"output token {index + 1} is {got[index][:80]!r} and should be {right[index]!r}. "
        "The server is faulty or serves another model, and this run's figures mean nothing"
    )
