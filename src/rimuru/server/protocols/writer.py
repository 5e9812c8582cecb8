"""What the protocols' writers have in common."""

import json
import operator
import uuid
from abc import ABC, abstractmethod

from rimuru.errors import RimuruError
from rimuru.server.generation import Generation
from rimuru.text.fields import Json
from rimuru.text.reply import Piece

# In ASCII, because some clients split a stream into lines at U+2028 and its kin too.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=operator.call).encode


def to_json(body: Json) -> bytes:
    """A value may be a function, which is called when its turn comes. Other threads can run at those."""
    return _encode(body).encode()


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % to_json(body)


def named_event(body: Json) -> bytes:
    return b"event: %b\n%b" % (body["type"].encode(), event(body))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Writer(ABC):
    """Writes one generation: `whole`, or `beginning`, a `chunk` for each piece, and `ending` or `failure`."""

    generation: Generation

    @abstractmethod
    def whole(self, replies: list[list[Piece]]) -> bytes: ...

    def beginning(self) -> bytes:
        """Nothing, unless the protocol has an event for it: clients time any chunk as a token."""
        return b""

    @abstractmethod
    def chunk(self, index: int, piece: Piece) -> bytes: ...

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RimuruError) -> bytes: ...

    def leave(self) -> None:  # noqa: B027
        """Called last for a stream, however it ended."""
