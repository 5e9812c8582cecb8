"""DeepSeek-V4's attention: to a window of tokens, and to entries that each stand for several earlier ones."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rimuru.blocks.attention import RotaryBlock
from rimuru.blocks.block import BlockCost
from rimuru.blocks.caches import Cache, PagedCache, StateCache
from rimuru.blocks.weights import Axis, WeightSpec, gain, stored, weight

# A ring has so many slots more than a token looks back. So the tokens of a decode step overwrite nothing that
# an earlier one of them needs, and taking the later ones back costs nothing.
SPARE_SLOTS = 7


class Compressor(NamedTuple):
    """An entry is a mean of its tokens' values, under a softmax of their gates for each column."""

    entry_tokens: int
    overlaps: bool  # the tokens of the entry before count too, with values and gates of their own

    @property
    def series(self) -> int:
        return 1 + self.overlaps


class WeightedIndexer(NamedTuple):
    """It compresses keys of its own, and weighs its heads' scores by the token. Every rank has it whole."""

    heads: int
    size: int
    most_chosen: int


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionBlock(RotaryBlock):
    """One latent is key and value for all heads. RoPE turns neighbouring pairs at its end, and is undone on
    the output, which each group of heads then projects to `group_rank` values.
    """

    rolls_back = True  # see `SPARE_SLOTS`

    heads: int
    head_size: int
    query_rank: int
    groups: int
    group_rank: int
    window: int  # the tokens that a token sees, itself included
    compressor: Compressor | None = None
    indexer: WeightedIndexer | None = None  # chooses among the entries. Without it, all are seen

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        residual, rank = Axis(hidden), Axis(self.query_rank)
        heads = Axis(self.heads, self.head_size, "query heads")
        groups = Axis(self.groups, self.group_rank, "output groups")
        own = {
            "latents": weight(
                "projection",
                stored("self_attn.q_a_proj.weight", rank, residual),
                stored("self_attn.kv_proj.weight", Axis(self.head_size), residual),
            ),
            "q_norm": gain("self_attn.q_a_norm.weight", self.query_rank),
            "kv_norm": gain("self_attn.kv_norm.weight", self.head_size),
            "query": weight("projection", stored("self_attn.q_b_proj.weight", heads, rank)),
            "sinks": weight("float32", stored("self_attn.sinks", heads._replace(size=1))),
            "groups_out": weight(
                "projection", stored("self_attn.o_a_proj.weight", groups, Axis(heads.length // self.groups))
            ),
            "attention_out": weight("projection", stored("self_attn.o_b_proj.weight", residual, groups)),
        }
        if self.compressor is None:
            return own
        pieces, modules = [], {"entry": "self_attn.compressor", "index": "self_attn.compressor.indexer"}
        for name, size in self.entry_sizes.items():
            module, width = modules[name], Axis(self.compressor.series, size)
            pieces += [stored(f"{module}.{each}_proj.weight", width, residual) for each in ("kv", "gate")]
            places = stored(f"{module}.position_bias", Axis(self.compressor.entry_tokens), width)
            own[f"{name}_bias"] = weight("float32", places)
            own[f"{name}_norm"] = gain(f"{module}.kv_norm.weight", size)
        if self.indexer is not None:
            module, index_heads = modules["index"], Axis(self.indexer.heads, self.indexer.size)
            pieces.append(stored(f"{module}.scorer.weights_proj.weight", Axis(index_heads.units), residual))
            own["index_query"] = weight("projection", stored(f"{module}.q_b_proj.weight", index_heads, rank))
        return own | {"compressor": weight("matrix", *pieces)}

    @property
    def entry_sizes(self) -> dict[str, int]:
        """Of all that is compressed."""
        sizes = {} if self.compressor is None else {"entry": self.head_size}
        return sizes | ({} if self.indexer is None else {"index": self.indexer.size})

    @property
    def window_ring(self) -> tuple[int, int]:
        """Its slots, and the values in each."""
        return self.window - 1 + SPARE_SLOTS, self.head_size

    @property
    def compressor_ring(self) -> tuple[int, int]:
        """Likewise. It holds the values and gates of the tokens that unfinished entries need."""
        if self.compressor is None:
            return 0, 0
        series = self.compressor.series
        return series * self.compressor.entry_tokens - 1 + SPARE_SLOTS, 2 * series * sum(
            self.entry_sizes.values()
        )

    def sliced(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, groups=self.groups // ranks)

    def caches(self) -> tuple[Cache, ...]:
        window = StateCache("conv", math.prod(self.window_ring))
        if self.compressor is None:
            return (window,)
        entries = (PagedCache(1, 1, size, self.compressor.entry_tokens) for size in self.entry_sizes.values())
        return *entries, StateCache("ssm", math.prod(self.compressor_ring)), window

    def cost(self, value_bytes: int) -> BlockCost:
        latent_bytes = self.head_size * value_bytes
        if self.compressor is None:
            return BlockCost(state_traffic=self.window * latent_bytes)
        tokens = self.compressor.entry_tokens
        if self.indexer is None:
            return BlockCost(self.heads * self.head_size // tokens, self.window * latent_bytes)
        return BlockCost(
            # Scores are one product with an entry, where attention is two.
            attention_width=self.indexer.heads * self.indexer.size // (2 * tokens),
            state_traffic=(self.window + self.indexer.most_chosen) * latent_bytes,
            unread_values=self.head_size // tokens,
        )
