"""Pages that are kept and copied together: a KV page, a hybrid's state, or a KV page and then a state.

A state is an SSM page for each recurrent layer and then a conv page for each, so a bundle's length says
what it holds.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rimuru.memory.allocator import Allocator, RequestKind
from rimuru.scheduler.plan import Copies

Bundle = tuple[int, ...]
_Item = TypeVar("_Item")


def kv_pages(bundle: Sequence[object]) -> int:
    return len(bundle) % 2


def states(bundle: Sequence[object]) -> int:
    return int(len(bundle) > 1)


def by_kind(bundle: Sequence[_Item]) -> Iterator[tuple[RequestKind, Sequence[_Item]]]:
    layers, kv = divmod(len(bundle), 2)
    if kv:
        yield "kv", bundle[:1]
    if layers:
        yield "ssm", bundle[kv : kv + layers]
        yield "conv", bundle[kv + layers :]


def free(allocator: Allocator, bundle: Sequence[int]) -> None:
    for kind, pages in by_kind(bundle):
        allocator.free(kind, pages)


def add_copies(copies: Copies, source: Sequence[int], destination: Sequence[int]) -> None:
    for kind, pairs in by_kind(list(zip(source, destination, strict=True))):
        copies.setdefault(kind, []).extend(pairs)
