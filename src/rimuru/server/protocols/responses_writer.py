"""Writes a reply in the Responses API's format, whole or as events."""

import base64
import itertools
import json
import time
from collections.abc import Mapping
from typing import Any

from rimuru.errors import RimuruError
from rimuru.server.errors import openai_error
from rimuru.server.generation import Generation
from rimuru.server.protocols.responses_tools import CUSTOM_INPUT, Origin
from rimuru.server.protocols.writer import Writer, named_event, new_id, to_json
from rimuru.text.fields import Json
from rimuru.text.parsing import Kind, TextSegment
from rimuru.text.reply import Piece


class ResponseEvents:
    """The response as it stands, and its numbered events."""

    def __init__(self, settings: Json) -> None:
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            "output": [],
            "usage": None,
            **settings,
        }
        self._numbers = itertools.count()

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers), **fields})

    def state(self, name: str) -> bytes:
        return self.event(f"response.{name}", response=self.response)

    def beginning(self) -> bytes:
        return self.state("created") + self.state("in_progress")

    def failure(self, error: RimuruError) -> bytes:
        """The published schema has the error's fields in the event itself. Clients read them in `error`."""
        described = openai_error(error)["error"]
        fallback = "server_error" if described["type"] == "server_error" else "invalid_prompt"
        summary = {"code": described["code"] or fallback, "message": described["message"]}
        self.response |= {"status": "failed", "error": summary}
        return self.event("error", **summary, param=described["param"], error=described) + self.state(
            "failed"
        )


class ResponsesWriter(Writer):
    def __init__(
        self,
        generation: Generation,
        events: ResponseEvents,
        origins: Mapping[str, Origin],
        encode_reasoning: bool,
    ) -> None:
        self.generation = generation
        self._events = events
        self._origins = origins
        self._encode_reasoning = encode_reasoning
        self._output: list[Json] = events.response["output"]  # the items that are done
        self._status = "completed"
        # The item of text that is being written.
        self._open: Kind | None = None
        self._id = ""
        self._texts: list[str] = []

    def whole(self, replies: list[list[Piece]]) -> bytes:
        for piece in replies[0]:
            self.chunk(0, piece)
        self.ending()
        return to_json(self._events.response)

    def beginning(self) -> bytes:
        return self._events.beginning()

    def chunk(self, index: int, piece: Piece) -> bytes:
        events = b""
        for segment in piece.segments:
            if segment.kind != self._open:
                events += self._close("completed")
                events += self._call(segment) if segment.kind == "call" else self._begin(segment.kind)
            if segment.kind != "call":
                self._texts.append(segment.text)
                events += self._text_event("delta", delta=segment.text)
        if piece.finish_reason == "length":
            self._status = "incomplete"
        return events

    def keep_alive(self) -> bytes:
        return self._events.state("in_progress")

    def ending(self) -> bytes:
        events = self._close(self._status)
        usage = self.generation.usage()
        self._events.response |= {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.reply,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.reply,
            },
        }
        return events + self._events.state(self._status)

    def failure(self, error: RimuruError) -> bytes:
        return self._events.failure(error)

    def _begin(self, kind: Kind) -> bytes:
        self._open, self._id, self._texts = kind, new_id("rs_" if kind == "reasoning" else "msg_"), []
        return self._event("output_item.added", item=self._item([], "in_progress")) + self._event(
            "content_part.added", item_id=self._id, content_index=0, part=self._part("")
        )

    def _close(self, status: str) -> bytes:
        if self._open is None:
            return b""
        text = "".join(self._texts)
        part = self._part(text)
        item = self._item([part], status)
        if self._open == "reasoning" and self._encode_reasoning:  # some clients send back nothing else
            item["encrypted_content"] = base64.b64encode(text.encode()).decode()
        events = self._text_event("done", text=text)
        events += self._event("content_part.done", item_id=self._id, content_index=0, part=part)
        self._open = None
        return events + self._done(item)

    def _call(self, segment: TextSegment) -> bytes:
        origin = self._origins.get(segment.name, Origin(segment.name))
        if origin.is_custom:
            kind, field, prefix, text = "custom_tool_call", "input", "ctc_", _custom_input(segment.text)
        else:
            kind, field, prefix, text = "function_call", "arguments", "fc_", segment.text
        item = {"type": kind, "id": new_id(prefix), "call_id": new_id("call_"), "name": origin.name}
        if origin.namespace is not None:
            item["namespace"] = origin.namespace
        return (
            self._event("output_item.added", item=item | {field: "", "status": "in_progress"})
            + self._event(f"{kind}_{field}.delta", item_id=item["id"], delta=text)
            + self._event(f"{kind}_{field}.done", item_id=item["id"], **{field: text})
            + self._done(item | {field: text, "status": "completed"})
        )

    def _item(self, content: list[Json], status: str) -> Json:
        own: Json = {"type": "reasoning", "summary": []}
        if self._open == "content":
            own = {"type": "message", "role": "assistant"}
        return own | {"id": self._id, "status": status, "content": content}

    def _part(self, text: str) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _text_event(self, step: str, **fields: Any) -> bytes:
        if self._open == "reasoning":
            return self._event(f"reasoning_text.{step}", item_id=self._id, content_index=0, **fields)
        return self._event(f"output_text.{step}", item_id=self._id, content_index=0, logprobs=[], **fields)

    def _done(self, item: Json) -> bytes:
        event = self._event("output_item.done", item=item)
        self._output.append(item)
        return event

    def _event(self, name: str, **fields: Any) -> bytes:
        return self._events.event(f"response.{name}", output_index=len(self._output), **fields)


def _custom_input(arguments: str) -> str:
    """A model may misname the one parameter."""
    given = json.loads(arguments)
    text = given.get(CUSTOM_INPUT, next(iter(given.values())) if len(given) == 1 else None)
    return text if isinstance(text, str) else arguments
