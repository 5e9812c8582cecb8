"""The three chat protocols behind one face, so that a test can be run in each.

A reply is reduced to its parts, its ending and its token counts.
A part is ("reasoning", text), ("content", text) or (a tool's name, its arguments or None).
"""

import json
import re

from tests.support.families import ADD, FAMILIES
from tests.support.scripted import LIMITS, events, named_events, say

KEYS = ("first-key", "second-key")
ORIGIN = "https://chat.example.com"
QUEUE = 160
AGENT = FAMILIES["qwen3"]
SCRIPT = AGENT.reply()
_TAG = re.compile(f"({'|'.join(AGENT.plain)})")


def _cut(position):
    """Between the tags, at a position that is in none of them."""
    position = next(
        (tag.start() for tag in _TAG.finditer(SCRIPT) if tag.start() < position < tag.end()), position
    )
    return [*_TAG.split(SCRIPT[:position]), *_TAG.split(SCRIPT[position:])]


WORDS = sorted(
    {part for at in range(len(SCRIPT)) for part in _cut(at) if len(part) > 1}.difference(AGENT.plain)
)


def say_in_two(position):
    """The order for `SCRIPT` in as few tokens as there can be with one ending at `position`."""
    return say(*(LIMITS.vocab_size + WORDS.index(part) if part in WORDS else part for part in _cut(position)))


def tokens_until(end):
    """How many tokens of `say(SCRIPT)` reach the first `end` in it."""
    return len(_TAG.sub("?", SCRIPT[: SCRIPT.index(end) + len(end)]).encode())


def arguments_of(text):
    """None for a call that a stream left unfinished."""
    try:
        return json.loads(text)
    except ValueError:
        assert text, "clients read no arguments as {}"
        return None


def joined_calls(deltas):
    """The calls of one choice of a chat's stream. At no time before its end is one valid JSON."""
    calls = []
    for part in (part for delta in deltas for part in delta.get("tool_calls", [])):
        assert part["index"] == len(calls) - ("id" not in part)
        if "id" in part:
            calls.append(part | {"function": dict(part["function"])})
        else:
            assert arguments_of(calls[-1]["function"]["arguments"]) is None
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    return calls


class Chat:
    path = "/v1/chat/completions"
    called, cut_off, stopped = "tool_calls", "length", "stop"

    def body(self, order, system="Rules.", **fields):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": order}]
        return {"messages": messages, "tools": [{"type": "function", "function": ADD}], **fields}

    def ceiling(self, tokens):
        return {"max_tokens": tokens}

    def streamed(self, client, body):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = events(client.post(self.path, json=body | options))
        choices = [chunk["choices"][0] for chunk in chunks]
        assert [bool(choice["finish_reason"]) for choice in choices] == [False] * (len(choices) - 1) + [True]
        deltas = [choice["delta"] for choice in choices]
        calls = joined_calls(deltas)
        fields = ("role", "content", "reasoning", "reasoning_content")
        message = {name: "".join(delta.get(name, "") for delta in deltas) for name in fields}
        choice = {"message": message | {"tool_calls": calls}, "finish_reason": choices[-1]["finish_reason"]}
        return {"choices": [choice], "usage": last["usage"]}

    def reduced(self, answer):
        (choice,) = answer["choices"]
        message, usage = choice["message"], answer["usage"]
        assert message.get("reasoning") == message.get("reasoning_content")
        parts = [(kind, message[kind]) for kind in ("reasoning", "content") if message.get(kind)]
        calls = message.get("tool_calls", [])
        assert len({call["id"] for call in calls}) == len(calls)
        parts += [(call["function"]["name"], arguments_of(call["function"]["arguments"])) for call in calls]
        return parts, choice["finish_reason"], (usage["prompt_tokens"], usage["completion_tokens"])

    def cached(self, answer):
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def add_turn(self, body, answer, result, reminder):
        message = answer["choices"][0]["message"]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": result} for call in message["tool_calls"]
        ]
        body["messages"] += [message, *results, {"role": "system", "content": reminder}]


class Messages:
    path = "/v1/messages"
    called, cut_off, stopped = "tool_use", "max_tokens", "end_turn"

    def body(self, order, system="Rules.", **fields):
        tool = {"name": ADD["name"], "description": ADD["description"], "input_schema": ADD["parameters"]}
        return {
            "system": [
                {"type": "text", "text": "x-anthropic-billing-header: 0"},
                {"type": "text", "text": system},
            ],
            "messages": [{"role": "user", "content": order}],
            "tools": [tool],
            "thinking": {"type": "adaptive"},
            **fields,
        }

    def ceiling(self, tokens):
        return {"max_tokens": tokens}

    def streamed(self, client, body):
        stream = named_events(client.post(self.path, json=body | {"stream": True}))
        start, *middle, totals, stop = [event for event in stream if event["type"] != "ping"]
        assert (start["type"], stop["type"]) == ("message_start", "message_stop")
        blocks, is_open, arguments = [], False, {}
        for event in middle:
            assert is_open == (event["type"] != "content_block_start")
            is_open = event["type"] != "content_block_stop"
            blocks += [event["content_block"]] if "content_block" in event else []
            assert event["index"] == len(blocks) - 1
            for field, text in event.get("delta", {}).items():
                if field == "partial_json":
                    arguments[event["index"]] = arguments.get(event["index"], "") + text
                elif field != "type":
                    blocks[-1][field] += text
        assert not is_open
        for index, text in arguments.items():
            blocks[index]["input"] = arguments_of(text)
        return {"content": blocks, **totals["delta"], "usage": totals["usage"]}

    def reduced(self, answer):
        kinds, usage = {"thinking": "reasoning", "text": "content"}, answer["usage"]
        parts = [
            (block["name"], block["input"]) if "id" in block else (kinds[block["type"]], block[block["type"]])
            for block in answer["content"]
        ]
        return (
            parts,
            answer["stop_reason"],
            (sum(count for name, count in usage.items() if "input" in name), usage["output_tokens"]),
        )

    def cached(self, answer):
        return answer["usage"]["cache_read_input_tokens"]

    def add_turn(self, body, answer, result, reminder):
        ids = [block["id"] for block in answer["content"] if "id" in block]
        results = [{"type": "tool_result", "tool_use_id": each, "content": result} for each in ids]
        note = {"type": "text", "text": f"<system-reminder>{reminder}</system-reminder>"}
        body["system"][0]["text"] += "1"
        body["messages"] += [
            {"role": "assistant", "content": answer["content"]},
            {"role": "user", "content": [*results, note]},
        ]


class Responses:
    path = "/v1/responses"
    called, cut_off, stopped = "completed", "incomplete", "completed"

    def body(self, order, system="Rules.", **fields):
        tools = [{"type": "function", **ADD}]
        return {
            "instructions": system,
            "input": [{"role": "user", "content": order}],
            "tools": tools,
            **fields,
        }

    def ceiling(self, tokens):
        return {"max_output_tokens": tokens}

    def streamed(self, client, body):
        stream = named_events(client.post(self.path, json=body | {"stream": True}))
        assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
        answer = stream[-1]["response"]
        assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", f"response.{answer['status']}")
        assert [event["item"] for event in stream if event["type"].endswith("item.done")] == answer["output"]
        for index, item in enumerate(answer["output"]):
            own = [event for event in stream if event.get("output_index") == index]
            assert own[0]["item"]["id"] == item["id"]
            text = "".join(event["delta"] for event in own if "delta" in event)
            assert text == (item["content"][0]["text"] if "content" in item else item["arguments"])
        return answer

    def reduced(self, answer):
        kinds, usage = {"reasoning": "reasoning", "message": "content"}, answer["usage"]
        parts = [
            (kinds[item["type"]], item["content"][0]["text"])
            if "content" in item
            else (item["name"], arguments_of(item["arguments"]))
            for item in answer["output"]
        ]
        return parts, answer["status"], (usage["input_tokens"], usage["output_tokens"])

    def cached(self, answer):
        return answer["usage"]["input_tokens_details"]["cached_tokens"]

    def add_turn(self, body, answer, result, reminder):
        ids = [item["call_id"] for item in answer["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": each, "output": result} for each in ids]
        body["input"] += [*answer["output"], *results, {"role": "developer", "content": reminder}]


CHAT, MESSAGES, RESPONSES = PROTOCOLS = Chat(), Messages(), Responses()


def whole(client, protocol, body):
    response = client.post(protocol.path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def told(client, protocol, body):
    """What the engine was given, with the prompt as text. The last order in `body` must be `tell;`."""
    parts, _, _ = protocol.reduced(whole(client, protocol, body))
    given = json.loads(parts[0][1])
    return given | {"prompt": client.post("/detokenize", json={"tokens": given["prompt"]}).json()["prompt"]}
