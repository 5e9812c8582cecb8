"""What blocks keep of a request between steps, and how all of a model's caches share pages."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from rimuru.config import DTYPE_BYTES
from rimuru.memory.geometry import StateSize, padded

WINDOW_PAGE_TOKENS = 16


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
    """Of a fixed size. A block's fill its part of a page of each kind, in the order declared.

    An SSM page may be of any size. A conv page is cut from an expert's page, so it should be small.
    """

    page: Literal["ssm", "conv"]
    values: int
    dtype: str | None = None  # the model's, unless it is given


class WindowCache(NamedTuple):
    """The keys and values of the last `tokens` tokens, in a ring that takes pages as it fills.

    An SSM page holds the keys of `WINDOW_PAGE_TOKENS` slots for all such blocks, and a conv page their
    values. So a model's are all alike, and it has no `StateCache` beside them.
    """

    tokens: int
    values: int  # of one token's keys, in the model's type


Cache = PagedCache | StateCache | WindowCache


class StatePlace(NamedTuple):
    """A block's part of one pair of a request's state pages. Sizes are in bytes, and padded as pages are."""

    layer: int  # which pair
    start: int  # in both pages
    ssm_bytes: int
    conv_bytes: int


def _place_states(sizes: list[tuple[int, int]], pages: tuple[int, int]) -> tuple[StatePlace, ...]:
    """Each in the first pair of pages with room, so that small states take no large page each."""
    places = []
    ends: list[list[int]] = [[0, 0] for _ in sizes]  # of what each pair holds
    for own in sizes:
        kinds = [kind for kind, size in enumerate(own) if size]
        starts = (max(pair[kind] for kind in kinds) for pair in ends)
        layer, start = next(
            (layer, start)
            for layer, start in enumerate(starts)
            if all(start + own[kind] <= pages[kind] for kind in kinds)
        )
        for kind in kinds:
            ends[layer][kind] = padded(start + own[kind])
        places.append(StatePlace(layer, start, *map(padded, own)))
    return tuple(places)


@dataclass(frozen=True)
class CacheLayout:
    """A KV page holds every paged cache's entries for its tokens, one cache after another."""

    paged: tuple[PagedCache, ...]
    kv_value_bytes: int
    states: tuple[StatePlace, ...]  # of the blocks with a cache that is not paged
    ssm_bytes: int  # the most that a page of each kind must hold
    conv_bytes: int
    window_tokens: int = 0  # of its `WindowCache`s

    @classmethod
    def of(cls, by_block: Iterable[tuple[Cache, ...]], dtype: str, kv_cache_dtype: str) -> Self:
        paged: list[PagedCache] = []
        windows: list[WindowCache] = []
        states = []
        for caches in by_block:
            paged += [cache for cache in caches if isinstance(cache, PagedCache)]
            windows += [cache for cache in caches if isinstance(cache, WindowCache)]
            sizes = {"ssm": 0, "conv": 0}
            for cache in caches:
                if isinstance(cache, StateCache):
                    sizes[cache.page] += cache.values * DTYPE_BYTES[cache.dtype or dtype]
            if any(sizes.values()):
                states.append((sizes["ssm"], sizes["conv"]))
        ssm, conv = (max((own[kind] for own in states), default=0) for kind in (0, 1))
        value_bytes = DTYPE_BYTES[dtype] if kv_cache_dtype == "auto" else 1
        if windows:
            if states or len(set(windows)) > 1:
                raise ValueError(f"Windows that grow cannot share pages with other state: {set(windows)}")
            part = padded(WINDOW_PAGE_TOKENS * windows[0].values * DTYPE_BYTES[dtype])
            page = len(windows) * part
            places = _place_states([(part, part)] * len(windows), (page, page))
            return cls(tuple(paged), value_bytes, places, page, page, windows[0].tokens)
        return cls(tuple(paged), value_bytes, _place_states(states, (ssm, conv)), ssm, conv)

    @property
    def state_layers(self) -> int:
        """A request has this many SSM pages, and as many conv pages, unless its state grows."""
        return len({place.layer for place in self.states})

    @property
    def state_size(self) -> StateSize:
        if self.window_tokens:
            return StateSize(-(-self.window_tokens // WINDOW_PAGE_TOKENS), WINDOW_PAGE_TOKENS)
        return StateSize(self.state_layers)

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
