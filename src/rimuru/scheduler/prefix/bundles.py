"""Pages that are kept and copied together: a KV page, a hybrid's state, or a KV page and then a state.

A state is some SSM pages and then as many conv pages, so a bundle's length says what it holds.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rimuru.memory.allocator import Allocator, RequestKind
from rimuru.scheduler.plan import Copies

Bundle = tuple[int, ...]
_Item = TypeVar("_Item")


def kv_pages(bundle: Sequence[object]) -> int:
    return len(bundle) % 2


def state_pages(bundle: Sequence[object]) -> int:
    return len(bundle) // 2


def grown(state: Sequence[int], ssm: Sequence[int], conv: Sequence[int]) -> list[int]:
    half = len(state) // 2
    return [*state[:half], *ssm, *state[half:], *conv]


def split(state: Sequence[int], pages: int) -> tuple[Bundle, Bundle]:
    """Its first state pages, and the rest."""
    ssm, conv = state[: len(state) // 2], state[len(state) // 2 :]
    return (*ssm[:pages], *conv[:pages]), (*ssm[pages:], *conv[pages:])


def by_kind(bundle: Sequence[_Item]) -> Iterator[tuple[RequestKind, Sequence[_Item]]]:
    half, kv = divmod(len(bundle), 2)
    if kv:
        yield "kv", bundle[:1]
    if half:
        yield "ssm", bundle[kv : kv + half]
        yield "conv", bundle[kv + half :]


def free(allocator: Allocator, bundle: Sequence[int]) -> None:
    for kind, pages in by_kind(bundle):
        allocator.free(kind, pages)


def add_copies(copies: Copies, source: Sequence[int], destination: Sequence[int]) -> None:
    for kind, pairs in by_kind(list(zip(source, destination, strict=True))):
        copies.setdefault(kind, []).extend(pairs)
