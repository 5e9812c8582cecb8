"""The size of each kind of page, chosen so that every kind tiles the one above it."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import count

# Bytes. Every page size is a multiple of it, and every address is an offset from the pool's base in these.
PAGE_UNIT = 256

_SSM_WASTE = Fraction(1, 32)  # of a huge page
_KV_WASTE = Fraction(1, 50)  # of an expert page
_FEWEST_KV_TOKENS, _BEST_KV_TOKENS, _MOST_KV_TOKENS = 4, 16, 32


@dataclass(frozen=True)
class Geometry:
    """Padded page sizes, 0 for a kind that the model lacks.

    A huge page splits into expert pages or SSM pages; an expert page, into KV pages or conv pages.
    """

    huge_bytes: int
    expert_bytes: int
    ssm_bytes: int
    kv_bytes: int
    kv_tokens: int
    conv_bytes: int

    def __post_init__(self) -> None:
        sizes = (self.huge_bytes, self.expert_bytes, self.ssm_bytes, self.kv_bytes, self.conv_bytes)
        if any(size < 0 or size % PAGE_UNIT for size in sizes):
            raise ValueError(f"Page sizes must be multiples of {PAGE_UNIT} bytes: {self}")
        if not 0 < self.expert_bytes <= self.huge_bytes or self.huge_bytes % self.expert_bytes:
            raise ValueError(f"A huge page must be a whole number of expert pages: {self}")
        if self.ssm_bytes > self.huge_bytes or max(self.kv_bytes, self.conv_bytes) > self.expert_bytes:
            raise ValueError(f"A page must fit in the page that it is split from: {self}")

    @property
    def experts_per_huge(self) -> int:
        return self.huge_bytes // self.expert_bytes

    @property
    def kv_per_expert(self) -> int:
        return self.expert_bytes // self.kv_bytes


def choose_geometry(
    expert_bytes: int, kv_token_bytes: int, ssm_bytes: int = 0, conv_bytes: int = 0
) -> Geometry:
    """From the unpadded sizes of one expert, one token's KV in all layers, and one layer's states."""
    ssm_page, conv_page = _pad(ssm_bytes), _pad(conv_bytes)
    expert_page = _pad(max(expert_bytes, kv_token_bytes, conv_bytes))
    kv_tokens = _choose_kv_tokens(expert_page, kv_token_bytes) if kv_token_bytes else 0
    return Geometry(
        huge_bytes=_choose_huge_page(expert_page, ssm_page) if ssm_page else expert_page,
        expert_bytes=expert_page,
        ssm_bytes=ssm_page,
        kv_bytes=_pad(kv_tokens * kv_token_bytes),
        kv_tokens=kv_tokens,
        conv_bytes=conv_page,
    )


def _pad(size: int) -> int:
    return -(-size // PAGE_UNIT) * PAGE_UNIT


def _choose_huge_page(expert_page: int, ssm_page: int) -> int:
    # The least common multiple would waste nothing, but quantisation scales can make it gigabytes.
    return next(size for size in count(expert_page, expert_page) if size % ssm_page <= size * _SSM_WASTE)


def _choose_kv_tokens(expert_page: int, token_bytes: int) -> int:
    """The count nearest the best that wastes little of an expert page, or else the one that wastes least."""

    def cost(tokens: int) -> tuple[Fraction, int]:
        held = expert_page // _pad(tokens * token_bytes) * tokens * token_bytes
        return max(1 - Fraction(held, expert_page), _KV_WASTE), abs(tokens - _BEST_KV_TOKENS)

    most = min(_MOST_KV_TOKENS, expert_page // token_bytes)
    return min(range(min(_FEWEST_KV_TOKENS, most), most + 1), key=cost)
