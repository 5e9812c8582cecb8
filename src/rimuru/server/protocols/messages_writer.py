"""Writes a reply in Anthropic's format, whole or as events."""

import itertools
import json

from rimuru.errors import RimuruError
from rimuru.records import FinishReason
from rimuru.server.errors import anthropic_error
from rimuru.server.generation import Generation
from rimuru.server.protocols.writer import Writer, named_event, new_id, to_json
from rimuru.text.fields import Json
from rimuru.text.reply import Piece
from rimuru.text.segments import Kind, TextSegment, settled, text_of

# Clients drop a thinking block that has no signature. Nothing checks it when it comes back.
_SIGNATURE = "dW5zaWduZWQ="
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(Writer):
    def __init__(self, generation: Generation, model_name: str) -> None:
        self.generation = generation
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._index = -1  # of the latest block
        self._open: Kind | None = None
        self._reason: FinishReason | None = None

    def whole(self, replies: list[list[Piece]]) -> bytes:
        (pieces,) = replies
        self._reason = pieces[-1].finish_reason
        segments = settled(segment for piece in pieces for segment in piece.segments)
        blocks: list[Json] = []
        for kind, group in itertools.groupby(segments, lambda segment: segment.kind):
            run = list(group)
            blocks += map(_block, run if kind == "call" else [TextSegment(kind, text_of(run, kind))])
        return to_json({**self._head, "content": blocks, **self._stop(), "usage": self._usage()})

    def beginning(self) -> bytes:
        usage = self._usage() | {"output_tokens": 0}
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return named_event({"type": "message_start", "message": message})

    def chunk(self, index: int, piece: Piece) -> bytes:
        self._reason = self.generation.replies[0].streamed_reason(piece.finish_reason)
        events = b""
        for segment in piece.segments:
            if segment.kind in _DELTAS and segment.kind != self._open:
                events += self._close()
                self._index, self._open = self._index + 1, segment.kind
                empty = _block(segment._replace(text=""))
                events += self._event("content_block_start", content_block=empty)
            if self._open and segment.kind != "broken":
                kind, field = _DELTAS[self._open]
                events += self._event("content_block_delta", delta={"type": kind, field: segment.text})
            if segment.kind in ("call_end", "broken"):
                events += self._close()
        return events

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def ending(self) -> bytes:
        totals = named_event({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        return self._close() + totals + named_event({"type": "message_stop"})

    def failure(self, error: RimuruError) -> bytes:
        return named_event(anthropic_error(error))

    def _event(self, kind: str, **fields: Json) -> bytes:
        return named_event({"type": kind, "index": self._index, **fields})

    def _close(self) -> bytes:
        kind, self._open = self._open, None
        events = b""
        if kind == "reasoning":
            events = self._event(
                "content_block_delta", delta={"type": "signature_delta", "signature": _SIGNATURE}
            )
        return events + self._event("content_block_stop") if kind else b""

    def _stop(self) -> Json:
        (reply,) = self.generation.replies
        if self._reason == "length":
            reason = "model_context_window_exceeded" if reply.fills_context else "max_tokens"
        else:
            reason = "tool_use" if reply.calls else "stop_sequence" if reply.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string}

    def _usage(self) -> Json:
        """Here the three kinds of input add up to the prompt."""
        usage = self.generation.usage()
        return {
            "input_tokens": usage.prompt - usage.cached - usage.newly_cached,
            "cache_creation_input_tokens": usage.newly_cached,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.reply,
        }


def _block(segment: TextSegment) -> Json:
    if segment.kind == "reasoning":
        return {"type": "thinking", "thinking": segment.text, "signature": _SIGNATURE if segment.text else ""}
    if segment.kind == "content":
        return {"type": "text", "text": segment.text}
    arguments = json.loads(segment.text or "{}")
    return {"type": "tool_use", "id": new_id("toolu_"), "name": segment.name, "input": arguments}
