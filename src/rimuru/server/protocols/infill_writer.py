"""Writes replies in llama.cpp's own format, whole or as chunks."""

import time

from rimuru.errors import RimuruError
from rimuru.server.errors import openai_error
from rimuru.server.generation import Generation
from rimuru.server.protocols.writer import Writer, event, to_json
from rimuru.text.fields import Json
from rimuru.text.reply import Piece


class InfillWriter(Writer):
    def __init__(self, generation: Generation, model_name: str, wanted: list[str]) -> None:
        """`wanted` names the fields of the last object, as `timings/prompt_n` does. Empty means all."""
        self.generation = generation
        self._model_name = model_name
        self._wanted = wanted
        self._began = time.monotonic()

    def whole(self, replies: list[list[Piece]]) -> bytes:
        (pieces,) = replies
        return to_json(self._last("".join([piece.text for piece in pieces])))

    def chunk(self, index: int, piece: Piece) -> bytes:
        return event({"index": 0, "content": piece.text, "stop": False}) if piece.text else b""

    def ending(self) -> bytes:
        return event(self._last(""))

    def failure(self, error: RimuruError) -> bytes:
        return event(openai_error(error))

    def _last(self, content: str) -> Json:
        generation, now = self.generation, time.monotonic()
        usage, word = generation.usage(), generation.replies[0].stop_string
        first_token = generation.first_token or now
        timings = {
            "cache_n": usage.cached,
            **_timing("prompt", usage.prompt - usage.cached, first_token - self._began),
            **_timing("predicted", usage.reply, now - first_token),
        }
        body = {
            "index": 0,
            "content": content,
            "model": self._model_name,
            "stop": True,
            "stop_type": "limit" if "length" in generation.finish_reasons else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": generation.replies[0].fills_context,
            "tokens_evaluated": usage.prompt,
            "tokens_predicted": usage.reply,
            "tokens_cached": usage.cached,
            "timings": timings,
        }
        if not self._wanted:
            return body
        paths = body | {f"timings/{name}": value for name, value in timings.items()}
        return {path: paths[path] for path in self._wanted if path in paths}


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
