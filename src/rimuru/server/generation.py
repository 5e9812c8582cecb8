"""What every protocol's request becomes."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from rimuru.records import FinishReason, Logprobs, TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.text.prompts import Prompt
from rimuru.text.reply import Piece, Reading, Reply
from rimuru.text.vocabulary import Vocabulary

_TAKEN_VALUES = 256  # tokens and logprobs at a time, so that no stream keeps the event loop for long


class Usage(NamedTuple):
    prompt: int  # each prompt once, however many choices it has
    cached: int  # of those
    newly_cached: int  # of the others
    reply: int
    reasoning: int  # of those


class Generation:
    """The replies to one HTTP request: `params.n` for its first prompt, then as many for the next."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompts: list[Prompt],
        params: SamplingParams,
        reading: Reading,
        cached_page_tokens: int = 0,
    ) -> None:
        self.prompts = prompts
        self.params = params
        self.reading = reading
        self.replies = [Reply(vocabulary, each, params, reading) for each in prompts for _ in range(params.n)]
        self.prompt_logprobs: dict[int, list[Logprobs | None]] = {}  # by the prompt's index
        self.size = self._unfinished = len(self.replies)
        self.first_token: float | None = None  # when it came, by `time.monotonic`
        self.finish_reasons: set[FinishReason] = set()
        self.values_per_token = 1 if params.logprobs is None else 2 + params.logprobs
        self.backlog = 0  # tokens and logprobs that have come and are not yet sent
        self.resume: Callable[[], None] | None = None  # set while the engine has paused the replies
        self.on_reply_end: Callable[[], None] = lambda: None
        self._cached_tokens = [0] * len(prompts)
        page = cached_page_tokens
        self._cacheable_tokens = [page and len(prompt.tokens) // page * page for prompt in prompts]
        self._pieces: list[tuple[int, Piece]] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def is_over(self) -> bool:
        """Whether the last piece has been taken."""
        return not self._unfinished and not self._pieces

    @property
    def num_prompt_logprobs(self) -> int:
        """As the replies will hold them, once for each choice."""
        if (alternatives := self.params.prompt_logprobs) is None:
            return 0
        return self.params.n * (alternatives + 1) * sum(len(prompt.tokens) for prompt in self.prompts)

    def prompt_bytes(self) -> int:
        """About the prompts' RAM: Python's integers, the engine's copies, images and logprobs."""
        tokens = sum(len(prompt.tokens) for prompt in self.prompts)
        pixels = sum(prompt.image_bytes for prompt in self.prompts)
        return tokens * (40 + 8 * self.params.n) + pixels + 200 * self.num_prompt_logprobs

    def usage(self) -> Usage:
        return Usage(
            sum(len(prompt.tokens) for prompt in self.prompts),
            sum(self._cached_tokens),
            sum(map(max, self._cacheable_tokens, self._cached_tokens)) - sum(self._cached_tokens),
            sum(reply.tokens for reply in self.replies),
            sum(reply.reasoning_tokens for reply in self.replies),
        )

    async def take(self) -> list[tuple[int, Piece]]:
        """(index of the reply, piece) for the next tokens. Waits for one, or for `wake`."""
        if not self.has_pieces() and self._error is None:
            self._changed.clear()
            await self._changed.wait()
        if self.has_pieces():
            pieces = self._pieces[: _TAKEN_VALUES // self.values_per_token]
            del self._pieces[: len(pieces)]
            for index, piece in pieces:
                if verifier := self.replies[index].verifier:
                    has_stopped = piece.finish_reason == "stop"
                    # Agents run a call as soon as its last brace comes.
                    if has_stopped or any(segment.kind == "call_end" for segment in piece.segments):
                        await asyncio.to_thread(verifier.verify, has_stopped)
            return pieces
        if self._error is not None:
            raise self._error
        return []

    def note_sent(self, tokens: int) -> None:
        self.backlog = max(self.backlog - tokens * self.values_per_token, 0)
        if self.resume is not None and not self._pieces:
            self.resume()
            self.resume = None

    def wake(self) -> None:
        self._changed.set()

    def put(self, index: int, event: TokenEvent) -> Piece:
        piece = self.replies[index].add(event)
        prompt, choice = divmod(index, self.params.n)
        if choice == 0:
            self._cached_tokens[prompt] = event.cached_tokens
            if event.prompt_logprobs is not None:
                self.prompt_logprobs[prompt] = event.prompt_logprobs
        self._pieces.append((index, piece))
        self.backlog += self.values_per_token
        self.first_token = self.first_token or time.monotonic()
        if piece.finish_reason is not None:
            self._unfinished -= 1
            self.on_reply_end()
            self.finish_reasons.add(piece.finish_reason)
        if self.has_pieces():
            self.wake()
        return piece

    def fail(self, error: Exception) -> None:
        self._error = error
        self.wake()

    def drop(self, error: Exception) -> None:
        """Fails at once, without the pieces that wait."""
        self._pieces, self.backlog, self._unfinished = [], 0, self.size
        self.fail(error)

    def has_pieces(self) -> bool:
        """A choice begins with its prompt's logprobs, which a sibling may be the one to bring."""
        awaited = self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.prompts)
        return bool(self._pieces) and not (awaited and self._unfinished)
