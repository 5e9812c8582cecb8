"""Recent responses and their items, which later requests name instead of sending them again."""

import json
import threading
from collections import Counter, OrderedDict, defaultdict
from typing import Any, NamedTuple

from rimuru.errors import RequestError
from rimuru.server.body import MAX_BODY_WITH_IMAGES, text_bytes
from rimuru.server.errors import NotStored
from rimuru.server.protocols.writer import to_json
from rimuru.text.fields import Json
from rimuru.utils.units import MIB, format_size

MAX_STORED_BYTES = 256 * MIB
# What the store may add to one request. A few bytes can name much, so the body's limits do not bound this.
MAX_RECALLED_BYTES = 16 * MIB  # besides images
MAX_RECALLED_BRACKETS = 500_000
_OVERHEAD = 512  # bytes of Python's own, at most, for an entry or an item in it
_REMEDY = "It was never stored here, or has made way for newer ones: send the whole conversation"


class _Entry(NamedTuple):
    """JSON as bytes, whose size is known and which the garbage collector need not walk."""

    body: bytes
    conversation: tuple[bytes, ...] | None  # a response's items, from the first turn to its own output
    size: int


class ResponseStore:
    """Each owner sees only its own. Several threads may use one at once."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self._capacity = capacity
        self._entries: dict[str, OrderedDict[str, _Entry]] = defaultdict(OrderedDict)  # last used last
        self._sizes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, owner: str, name: str, body: bytes, conversation: tuple[bytes, ...] | None = None) -> None:
        """Room comes from the owner who holds most, so that a busy one cannot push out the others."""
        size = sum(len(each) + _OVERHEAD for each in (body, *(conversation or ())))
        with self._lock:
            self._remove(owner, name)
            self._entries[owner][name] = _Entry(body, conversation, size)
            self._sizes[owner] += size
            while self._sizes.total() > self._capacity:
                ((largest, _),) = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._entries[largest])))

    def item(self, owner: str, name: str, where: str) -> bytes:
        entry = self._use(owner, name)
        if entry is None or entry.conversation is not None:
            raise NotStored(f"Item with id {_quoted(name)} not found. {_REMEDY}", param=where)
        return entry.body

    def conversation(self, owner: str, name: str) -> tuple[bytes, ...]:
        entry = self._use(owner, name)
        if entry is None or entry.conversation is None:
            raise RequestError(
                f"Previous response with id {_quoted(name)} not found. {_REMEDY}",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return entry.conversation

    def response(self, owner: str, name: str) -> bytes:
        entry = self._use(owner, name)
        if entry is None or entry.conversation is None:
            raise NotStored(f"Response with id {_quoted(name)} not found", param="response_id")
        return entry.body

    def delete(self, owner: str, name: str) -> None:
        """With its output. May take long: call it on a thread."""
        output = json.loads(self.response(owner, name))["output"]
        with self._lock:
            for each in (name, *(item["id"] for item in output)):
                self._remove(owner, each)

    def _remove(self, owner: str, name: str) -> None:
        if entry := self._entries[owner].pop(name, None):
            self._sizes[owner] -= entry.size

    def _use(self, owner: str, name: str) -> _Entry | None:
        with self._lock:
            entries = self._entries[owner]
            if name in entries:
                entries.move_to_end(name)
            return entries.get(name)


class Transcript:
    """One request's items: those that it recalls, those that it brings, and then its output."""

    def __init__(self, store: ResponseStore, owner: str, is_kept: bool) -> None:
        self._store, self._owner, self._is_kept = store, owner, is_kept
        self._items: list[bytes] = []
        self._recalled_bytes = self._recalled_images = self._recalled_brackets = 0

    def recall(self, response: str) -> list[Json]:
        return [self._recall(item) for item in self._store.conversation(self._owner, response)]

    def add_input(self, where: str, item: Any) -> Any:
        """The item, or the one that it refers to."""
        if isinstance(item, dict) and isinstance(item.get("id"), str):
            kind = item.get("type") or ("message" if "role" in item else "item_reference")
            if kind == "item_reference":
                return self._recall(self._store.item(self._owner, item["id"], where))
        if self._is_kept:
            self._items.append(to_json(item))
        return item

    def add_output(self, item: Json) -> None:
        """At once, since a client may refer to it even if the stream goes no further."""
        if self._is_kept:
            if "content" in item:
                item = item | {
                    "content": [{"type": each["type"], "text": each["text"]} for each in item["content"]]
                }
            self._items.append(to_json(item))
            self._store.put(self._owner, item["id"], self._items[-1])

    def finish(self, response: Json) -> None:
        if self._is_kept:
            self._store.put(self._owner, response["id"], to_json(response), tuple(self._items))

    def _recall(self, item: bytes) -> Json:
        self._recalled_bytes += (text := text_bytes(item, MAX_RECALLED_BYTES))
        self._recalled_images += len(item) - text
        self._recalled_brackets += item.count(b"[") + item.count(b"{")
        if (
            self._recalled_bytes > MAX_RECALLED_BYTES
            or self._recalled_images > MAX_BODY_WITH_IMAGES
            or self._recalled_brackets > MAX_RECALLED_BRACKETS
        ):
            raise RequestError(
                "The stored items that the request names hold over "
                f"{format_size(MAX_RECALLED_BYTES)} of text, "
                f"{format_size(MAX_BODY_WITH_IMAGES)} of images or {MAX_RECALLED_BRACKETS} opening brackets: "
                "shorten the conversation",
                param="input",
                code="context_length_exceeded",
            )
        self._items.append(item)
        return json.loads(item)


def _quoted(name: str) -> str:
    return repr(name[:100])
