"""What blocks keep of a request between steps, and how all of a model's caches share pages."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from rimuru.config import DTYPE_BYTES


class PagedCache(NamedTuple):
    """Grows by one entry for every `tokens` tokens, in the KV cache's type.

    Keys and values are two parts of an entry. A latent or an index key is one part with one head.
    """

    parts: int
    heads: int
    size: int
    tokens: int = 1

    @property
    def values(self) -> int:
        return self.parts * self.heads * self.size


class StateCache(NamedTuple):
    """Of a fixed size. A block with any has a page of each kind, which they fill in the order declared.

    An SSM page may be of any size. A conv page is cut from an expert's page, so it should be small.
    """

    page: Literal["ssm", "conv"]
    values: int
    dtype: str | None = None  # the model's, unless it is given


Cache = PagedCache | StateCache


@dataclass(frozen=True)
class CacheLayout:
    """A KV page holds every paged cache's entries for its tokens, one cache after another."""

    paged: tuple[PagedCache, ...]
    kv_value_bytes: int
    state_layers: int  # blocks with a cache of a fixed size
    ssm_bytes: int  # the most that one of them keeps in each of its pages
    conv_bytes: int

    @classmethod
    def of(cls, by_block: Iterable[tuple[Cache, ...]], dtype: str, kv_cache_dtype: str) -> Self:
        paged: list[PagedCache] = []
        states = []
        for caches in by_block:
            paged += [cache for cache in caches if isinstance(cache, PagedCache)]
            sizes = {"ssm": 0, "conv": 0}
            for cache in caches:
                if isinstance(cache, StateCache):
                    sizes[cache.page] += cache.values * DTYPE_BYTES[cache.dtype or dtype]
            if any(sizes.values()):
                states.append(sizes)
        ssm, conv = (max((sizes[page] for sizes in states), default=0) for page in ("ssm", "conv"))
        return cls(
            tuple(paged), DTYPE_BYTES[dtype] if kv_cache_dtype == "auto" else 1, len(states), ssm, conv
        )

    @property
    def token_bytes(self) -> int:
        return sum(-(-cache.values // cache.tokens) for cache in self.paged) * self.kv_value_bytes

    @property
    def entry_tokens(self) -> int:
        """A KV page holds a multiple of this many tokens, so that it ends inside no entry."""
        return math.lcm(*(cache.tokens for cache in self.paged))

    def offsets(self, page_tokens: int) -> list[int]:
        """Where each paged cache begins in a KV page, in values."""
        sizes = [page_tokens // cache.tokens * cache.values for cache in self.paged]
        return [sum(sizes[:index]) for index in range(len(sizes))]
