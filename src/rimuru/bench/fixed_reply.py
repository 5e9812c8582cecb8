"""A reply of a fixed length, whose every token is checked where the model is a stand-in."""

from collections.abc import Sequence

from rimuru.bench.errors import BenchError
from rimuru.bench.reply import TimedReply
from rimuru.checkpoint.standin.source import word


class FixedReply(TimedReply):
    """`expected` is the whole right reply, where it is known. Then `times` mark each new token."""

    def __init__(self, prompt: list[int], max_tokens: int, expected: Sequence[int] | None) -> None:
        super().__init__()
        self.prompt, self.max_tokens = prompt, max_tokens
        self.done = False
        self._expected = None if expected is None else " ".join(map(word, expected))
        self._words: list[int] = []  # received up to each of `times`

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
        super().receive(data, now)
        if not self.closed:
            return
        if self._expected is not None and self.text.strip() != self._expected:
            raise self._wrong_token()
        if self.output_tokens != self.max_tokens or not self.times:
            raise BenchError(
                f"A request for {self.max_tokens} tokens ended after {len(self.times)} chunks, and the "
                f"server counted {self.output_tokens} tokens: it must honour ignore_eos and include_usage"
            )
        self.done = True

    def _add_text(self, text: str, now: float) -> None:
        if self._expected is None:
            self.times.append(now)
            return
        self.text += text
        if not self._expected.startswith(self.text.strip()):
            raise self._wrong_token()
        words = self.text.count("t")  # each word has one
        if words > (self._words[-1] if self._words else 0):
            self._words.append(words)
            self.times.append(now)

    def _wrong_token(self) -> BenchError:
        return wrong_token([*map(word, self.prompt)], self.text.split(), (self._expected or "").split())


def wrong_token(prompt: Sequence[str], got: Sequence[str], right: Sequence[str]) -> BenchError:
    """Each is a list of a stand-in's words."""
    got, right = [*got, "<end>"], [*right, "<end>"]
    index = next((n for n, pair in enumerate(zip(got, right, strict=False)) if pair[0] != pair[1]), 0)
    return BenchError(
        f"WRONG TOKEN: after a prompt of {len(prompt)} tokens that ends in {prompt[-1]}, "
        f"output token {index + 1} is {got[index][:80]!r} and should be {right[index]!r}. "
        "The server is faulty or serves another model, and this run's figures mean nothing"
    )
