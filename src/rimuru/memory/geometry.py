"""The size of each kind of page, chosen so that every kind tiles a huge page with little left over."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from heapq import merge
from itertools import count
from typing import NamedTuple

# Bytes. Every page size is a multiple of it, and every address is an offset from the pool's base in these.
PAGE_UNIT = 256

_RIGID_WASTE = Fraction(1, 32)  # of a huge page, when it holds pages whose size cannot be chosen
_EXPERT_WASTE = Fraction(1, 50)  # of all experts' bytes
_KV_WASTE = Fraction(1, 50)  # of an expert page
_FEWEST_KV_TOKENS, _BEST_KV_TOKENS, _MOST_KV_TOKENS = 4, 16, 32
_KV_PAGES_WITHOUT_EXPERTS = 16  # in a huge page


@dataclass(frozen=True)
class Geometry:
    """Padded page sizes, 0 for a kind that the model lacks. A huge page splits into pages of one kind."""

    huge_bytes: int
    expert_bytes: tuple[int, ...]  # by page class
    ssm_bytes: int
    kv_bytes: int
    kv_tokens: int
    conv_bytes: int

    def __post_init__(self) -> None:
        sizes = (self.huge_bytes, *self.expert_bytes, self.ssm_bytes, self.kv_bytes, self.conv_bytes)
        if any(size < 0 or size % PAGE_UNIT for size in sizes):
            raise ValueError(f"Page sizes must be multiples of {PAGE_UNIT} bytes: {self}")
        if max(sizes) > self.huge_bytes:
            raise ValueError(f"A page must fit in the huge page that it is split from: {self}")

    def huge_pages(self, page_bytes: int, pages: int) -> int:
        """That so many pages of one kind take, when there are no gaps between them."""
        return pages and -(-pages // (self.huge_bytes // page_bytes))


class StateSize(NamedTuple):
    """How many state pages a request holds. A state page is an SSM page and a conv page, counted as one."""

    most: int = 0
    page_tokens: int = 0  # if the state grows, by a page for every so many tokens

    @property
    def grows(self) -> bool:
        return self.page_tokens > 0

    def pages(self, tokens: int) -> int:
        return min(max(-(-tokens // self.page_tokens), 1), self.most) if self.page_tokens else self.most


NO_STATE = StateSize()


def choose_geometry(
    experts: Sequence[tuple[int, int]],
    kv_token_bytes: int,
    ssm_bytes: int = 0,
    conv_bytes: int = 0,
    entry_tokens: int = 1,
) -> Geometry:
    """From unpadded sizes: (bytes, count) of each class of experts, with the commonest first, one token's KV
    in all layers, and the two state pages. A model without experts gets one class, which stays empty.
    A KV page holds a multiple of `entry_tokens`.
    """
    nominal = max(_KV_PAGES_WITHOUT_EXPERTS * padded(_BEST_KV_TOKENS * kv_token_bytes), PAGE_UNIT)
    classes = [(padded(size), number) for size, number in experts or [(nominal, 0)]]
    ssm_page, conv_page = padded(ssm_bytes), padded(conv_bytes)
    entry_bytes = entry_tokens * kv_token_bytes
    rigid = [ssm_page, padded(entry_bytes) * (entry_tokens > _MOST_KV_TOKENS)]
    huge_page = _choose_huge_page(classes, rigid, max(conv_page, entry_bytes))
    # Requests take pages from experts a few at a time, so KV pages are cut to the measure of an expert's.
    measure = classes[0][0] if classes[0][0] >= entry_bytes else huge_page
    kv_tokens = _choose_kv_tokens(measure, kv_token_bytes, entry_tokens) if kv_token_bytes else 0
    return Geometry(
        huge_bytes=huge_page,
        expert_bytes=tuple(size for size, _ in classes),
        ssm_bytes=ssm_page,
        kv_bytes=padded(kv_tokens * kv_token_bytes),
        kv_tokens=kv_tokens,
        conv_bytes=conv_page,
    )


def padded(size: int) -> int:
    return -(-size // PAGE_UNIT) * PAGE_UNIT


def _choose_huge_page(classes: list[tuple[int, int]], rigid: list[int], least: int) -> int:
    """The least common multiple would waste nothing, but quantisation scales can make it gigabytes."""

    def suits(huge: int) -> bool:
        if huge < max(least, *(size for size, _ in classes)):
            return False
        taken = sum(Fraction(number * huge, huge // size) for size, number in classes)
        needed = sum(number * size for size, number in classes)
        return taken <= needed * (1 + _EXPERT_WASTE) and all(
            huge % page <= huge * _RIGID_WASTE for page in rigid if page
        )

    return next(filter(suits, merge(*(count(size, size) for size, _ in classes))))


def _choose_kv_tokens(page: int, token_bytes: int, multiple: int) -> int:
    """The count nearest the best that wastes little of `page`, or else the one that wastes least."""

    def cost(tokens: int) -> tuple[Fraction, int]:
        held = page // padded(tokens * token_bytes) * tokens * token_bytes
        return max(1 - Fraction(held, page), _KV_WASTE), abs(tokens - _BEST_KV_TOKENS)

    most = min(_MOST_KV_TOKENS, page // token_bytes)
    counts = [tokens for tokens in range(min(_FEWEST_KV_TOKENS, most), most + 1) if tokens % multiple == 0]
    return min(counts, key=cost, default=multiple)
