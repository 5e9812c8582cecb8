"""The parts in which a reply reaches the protocols."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

# A call streams as "call", any number of "arguments", and "call_end": their texts make a JSON object, whose
# last brace waits until the call is known to be sound. If it is cut off or malformed, "broken" ends it
# instead, with all that the model wrote for it.
Kind = Literal["reasoning", "content", "call", "arguments", "call_end", "broken"]


class TextSegment(NamedTuple):
    kind: Kind
    text: str
    name: str = ""  # of the tool, in a "call"


def settled(segments: Iterable[TextSegment]) -> Iterator[TextSegment]:
    """For a reply that is sent whole: each call is one "call", and a broken one is content."""
    parts: list[TextSegment] = []
    for segment in segments:
        if segment.kind in ("call", "arguments"):
            parts.append(segment)
        elif segment.kind == "call_end":
            yield parts[0]._replace(text="".join(part.text for part in (*parts, segment)))
            parts = []
        elif segment.kind == "broken":
            yield TextSegment("content", segment.text)
            parts = []
        else:
            yield segment


def text_of(segments: Iterable[TextSegment], kind: Kind) -> str:
    return "".join([segment.text for segment in segments if segment.kind == kind])
