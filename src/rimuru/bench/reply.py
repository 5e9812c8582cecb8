"""One streamed reply from any OpenAI-compatible server, on either route."""

import json
import operator
from typing import Any

from rimuru.bench.errors import CaseError


class TimedReply:
    """Times are `time.perf_counter`'s. Only the text is sure to come: usage and `[DONE]` may not."""

    def __init__(self) -> None:
        self.sent = 0.0
        self.times: list[float] = []  # of the chunks that brought text
        self.ended: float | None = None  # the last chunk with a choice
        self.text = ""
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.finish_reason: str | None = None
        self.closed = False  # by `[DONE]`

    def receive(self, data: bytes, now: float) -> None:
        """Takes the data of one server-sent event."""
        if data == b"[DONE]":
            self.closed = True
            return
        try:
            self._add(json.loads(data), now)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CaseError(f"The server sent this instead of a token: {data[:500]!r}") from None

    def _add(self, chunk: dict[str, Any], now: float) -> None:
        usage = chunk.get("usage") or {}
        if chunk.get("error") or not (usage or "choices" in chunk):
            raise ValueError(chunk)
        self.prompt_tokens = operator.index(usage.get("prompt_tokens") or 0) or self.prompt_tokens
        self.output_tokens = operator.index(usage.get("completion_tokens") or 0) or self.output_tokens
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            self.cached_tokens = operator.index(cached)
        for choice in chunk.get("choices") or ():
            if choice.get("finish_reason") in ("error", "abort"):
                raise ValueError(chunk)
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
            self._add_text(reasoning + (choice.get("text") or delta.get("content") or ""), now)
            self.ended = now
            self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def _add_text(self, text: str, now: float) -> None:
        if text:
            self.text += text
            self.times.append(now)
