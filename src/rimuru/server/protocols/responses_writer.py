"""Writes a reply in the Responses API's format, whole or as events."""

import base64
import itertools
import json
import re
import time
from collections.abc import Mapping
from typing import Any

from rimuru.errors import RimuruError
from rimuru.server.errors import openai_error
from rimuru.server.generation import Generation
from rimuru.server.protocols.logprobs import Deferred, chat_logprobs
from rimuru.server.protocols.responses_store import Transcript
from rimuru.server.protocols.responses_tools import CUSTOM_INPUT, ToolOrigin
from rimuru.server.protocols.writer import Writer, named_event, new_id, to_json
from rimuru.text.fields import Json
from rimuru.text.reply import Piece
from rimuru.text.segments import Kind, TextSegment, settled
from rimuru.text.vocabulary import Vocabulary

_CUSTOM_START = re.compile(rf'\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
# Of a JSON string: no part of an escape, and no half of a pair of surrogates.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|(?i:\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|\\u(?!d[89a-f])[\da-f]{4}))*+'
)


class ResponseEvents:
    """The response as it stands, and its numbered events."""

    def __init__(self, settings: Json) -> None:
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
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
        vocabulary: Vocabulary,
        events: ResponseEvents,
        transcript: Transcript,
        origins: Mapping[str, ToolOrigin],
        encode_reasoning: bool,
    ) -> None:
        self.generation = generation
        self._vocabulary = vocabulary
        self._events = events
        self._transcript = transcript
        self._origins = origins
        self._encode_reasoning = encode_reasoning
        self._output: list[Json] = events.response["output"]  # the items that are done
        self._status = "completed"
        self._unscored: list[Piece] = []  # those that may yet turn out to be a message's text
        # The item that is being written.
        self._open: Kind | None = None
        self._id = ""
        self._texts: list[str] = []
        self._scores: list[Deferred] = []
        self._call: _CallItem

    def whole(self, replies: list[list[Piece]]) -> bytes:
        for segment in settled(segment for piece in replies[0] for segment in self._segments(piece)):
            self._write(segment)
            if segment.kind == "call":
                self._write(TextSegment("call_end", ""))
        self._status = "incomplete" if replies[0][-1].finish_reason == "length" else "completed"
        self.ending()
        return to_json(self._events.response)

    def beginning(self) -> bytes:
        return self._events.beginning()

    def chunk(self, index: int, piece: Piece) -> bytes:
        if self.generation.replies[0].streamed_reason(piece.finish_reason) == "length":
            self._status = "incomplete"
        return b"".join(map(self._write, self._segments(piece)))

    def keep_alive(self) -> bytes:
        return self._events.state("in_progress")

    def ending(self) -> bytes:
        events = self._close(self._status)
        usage = self.generation.usage()
        self._events.response |= {
            "status": self._status,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {
                    "cached_tokens": usage.cached,
                    "cache_write_tokens": usage.newly_cached,
                },
                "output_tokens": usage.reply,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.reply,
            },
        }
        self._transcript.finish(self._events.response)
        return events + self._events.state(self._status)

    def failure(self, error: RimuruError) -> bytes:
        return self._events.failure(error)

    def leave(self) -> None:
        """A client that stops a reply refers to its unfinished item in the next turn."""
        if self._open is not None:
            self._transcript.add_output(self._item([self._part("".join(self._texts))], "incomplete"))

    def _segments(self, piece: Piece) -> list[TextSegment]:
        """Only a message's tokens have their logprobs shown, and its text may come later than they do."""
        if piece.logprobs is not None:
            is_markup = self._vocabulary.label(piece.token) in self._vocabulary.added_ids
            if not is_markup or self._vocabulary.label(piece.token) in piece.text:
                self._unscored.append(piece)
            if not piece.text and (is_markup or piece.segments):
                self._unscored.clear()
        return piece.segments

    def _write(self, segment: TextSegment) -> bytes:
        if segment.kind not in ("reasoning", "content"):
            return self._write_call(segment)
        events = b"" if segment.kind == self._open else self._close("completed") + self._begin(segment.kind)
        scores = []
        if self._unscored and segment.kind == "content":
            scores, self._unscored = chat_logprobs(self._vocabulary, self._unscored), []
            # Blank lines before an answer are no part of it.
            if not (self._texts or segment.text[0].isspace()):
                scores = list(itertools.dropwhile(lambda score: score()["token"].isspace(), scores))
            self._scores += scores
        self._texts.append(segment.text)
        return events + self._text_event("delta", scores, delta=segment.text)

    def _begin(self, kind: Kind) -> bytes:
        self._open, self._id = kind, new_id("rs_" if kind == "reasoning" else "msg_")
        self._texts, self._scores = [], []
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
        events = self._text_event("done", self._scores, text=text)
        events += self._event("content_part.done", item_id=self._id, content_index=0, part=part)
        self._open = None
        return events + self._done(item)

    def _write_call(self, segment: TextSegment) -> bytes:
        events = b""
        if segment.kind == "call":
            self._call = _CallItem(self._origins.get(segment.name, ToolOrigin(segment.name)))
            events = self._close("completed")
        call = self._call
        # Such an item holds the arguments as an object, so it comes whole or not at all.
        if call.origin.is_defined:
            call.add(segment.text, is_last=False)
            if segment.kind == "call_end":
                events += self._event("output_item.added", item=call.item("in_progress"))
                events += self._done(call.item("completed"))
            return events
        if segment.kind == "call":
            events += self._event("output_item.added", item=call.item("in_progress"))
        if segment.kind == "broken":
            # Clients run any call that is done. Half of a JSON object stops them, but half of a text cannot.
            if call.field == "arguments":
                return self._done(call.item("incomplete"))
            self._output.append(call.item("incomplete"))
            return b""
        if delta := call.add(segment.text, is_last=segment.kind == "call_end"):
            events += self._event(f"{call.kind}_{call.field}.delta", item_id=call.id, delta=delta)
        if segment.kind == "call_end":
            item = call.item("completed")
            fields = {call.field: item[call.field], "name": item["name"]}
            events += self._event(f"{call.kind}_{call.field}.done", item_id=call.id, **fields) + self._done(
                item
            )
        return events

    def _item(self, content: list[Json], status: str) -> Json:
        own: Json = {"type": "reasoning", "summary": []}
        if self._open == "content":
            own = {"type": "message", "role": "assistant"}
        return own | {"id": self._id, "status": status, "content": content}

    def _part(self, text: str) -> Json:
        if self._open == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._scores}

    def _text_event(self, step: str, scores: list[Deferred], **fields: Any) -> bytes:
        if self._open == "reasoning":
            return self._event(f"reasoning_text.{step}", item_id=self._id, content_index=0, **fields)
        return self._event(
            f"output_text.{step}", item_id=self._id, content_index=0, logprobs=scores, **fields
        )

    def _done(self, item: Json) -> bytes:
        event = self._event("output_item.done", item=item)
        self._output.append(item)
        self._transcript.add_output(item)
        return event

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return self._events.event(f"response.{name}", output_index=len(self._output), **fields)


class _CallItem:
    """A call as it is written. The input of a custom tool is the text of its one argument."""

    def __init__(self, origin: ToolOrigin) -> None:
        self.origin = origin
        self.kind, self.field = (
            ("custom_tool_call", "input") if origin.is_custom else ("function_call", "arguments")
        )
        self.id, self._call_id = new_id("ctc_" if origin.is_custom else "fc_"), new_id("call_")
        self._arguments: list[str] = []
        self._undecoded, self._in_input = "", False
        self._sent = 0  # characters of the input

    def add(self, text: str, is_last: bool) -> str:
        """Returns what the client has not seen yet."""
        self._arguments.append(text)
        if not self.origin.is_custom:
            return text
        if is_last:
            return _custom_input("".join(self._arguments))[self._sent :]
        self._undecoded += text
        if not self._in_input and (start := _CUSTOM_START.match(self._undecoded)):
            self._undecoded, self._in_input = self._undecoded[start.end() :], True
        if not (self._in_input and (whole := _WHOLE_CHARACTERS.match(self._undecoded))):
            return ""
        self._undecoded, decoded = self._undecoded[whole.end() :], json.loads(f'"{whole[0]}"')
        self._sent += len(decoded)
        return decoded

    def item(self, status: str) -> Json:
        text = "".join(self._arguments)
        if self.origin.is_defined:
            own = self.origin.defined_call(json.loads(text))
            return own | {"id": self.id, "call_id": self._call_id, "status": status}
        if self.origin.is_custom:  # half an input would look like a whole one
            text = _custom_input(text) if status == "completed" else ""
        item = {"type": self.kind, "id": self.id, "call_id": self._call_id, "name": self.origin.name}
        if self.origin.namespace is not None:
            item["namespace"] = self.origin.namespace
        return item | {self.field: text, "status": status}


def _custom_input(arguments: str) -> str:
    """A model may misname the one parameter."""
    given = json.loads(arguments)
    text = given.get(CUSTOM_INPUT, next(iter(given.values())) if len(given) == 1 else None)
    return text if isinstance(text, str) else arguments
