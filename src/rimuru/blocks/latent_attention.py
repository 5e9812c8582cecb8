"""Multi-head latent attention (MLA): one latent a token, from which every head's key and value follow."""

from dataclasses import dataclass, replace
from typing import Self

from rimuru.blocks.attention import RotaryBlock
from rimuru.blocks.block import BlockCost
from rimuru.blocks.caches import Cache, PagedCache
from rimuru.blocks.indexer import GatedIndexer
from rimuru.blocks.weights import Axis, WeightSpec, gain, pieces, stored, weight


@dataclass(frozen=True, kw_only=True)
class LatentAttentionBlock(RotaryBlock):
    """A head's key is `key_size` values expanded from the latent, then a rotated tail that all heads share.

    The tail is `rope.rotated` wide. The cache holds the latent and the tail, and every rank has it whole.
    """

    rolls_back = True

    heads: int
    query_rank: int | None  # of the queries' own latent, if they have one
    rank: int
    key_size: int
    value_size: int
    scale: float
    interleaved: bool  # whether neighbours turn together, or values that lie half a tail apart
    norm_eps: float  # of both latents
    indexer: GatedIndexer | None = None  # chooses the tokens that are seen. It goes with `query_rank`

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        residual, rank = Axis(hidden), Axis(self.rank)
        queries, keys, values = (
            Axis(self.heads, size, "query heads")
            for size in (self.key_size + self.rope.rotated, self.key_size, self.value_size)
        )
        to_keys, to_values = pieces("self_attn.kv_b_proj.weight", [keys, values], rank, groups=self.heads)
        # Decoding multiplies by the transpose of `latent_keys`, which no codec reads.
        own = {
            "latent_norm": gain("self_attn.kv_a_layernorm.weight", self.rank),
            "latent_keys": weight("values", to_keys),
            "latent_values": weight("values", to_values),
            "attention_out": weight("projection", stored("self_attn.o_proj.weight", residual, values)),
        }
        if self.query_rank is None:
            query = stored("self_attn.q_proj.weight", queries, residual)
        else:
            query = stored("self_attn.q_a_proj.weight", narrow := Axis(self.query_rank), residual)
            own["query_norm"] = gain("self_attn.q_a_layernorm.weight", self.query_rank)
            own["query_up"] = weight("projection", stored("self_attn.q_b_proj.weight", queries, narrow))
            own |= {} if self.indexer is None else self.indexer.weights(hidden, self.query_rank)
        entry = stored("self_attn.kv_a_proj_with_mqa.weight", Axis(self.rank + self.rope.rotated), residual)
        return own | {"qkv": weight("projection", query, entry)}

    def sliced(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks)

    def caches(self) -> tuple[Cache, ...]:
        index = () if self.indexer is None else self.indexer.caches()
        return PagedCache(1, 1, self.rank + self.rope.rotated), *index

    def cost(self, value_bytes: int) -> BlockCost:
        """Without an indexer, that of a long prompt, whose latents are expanded."""
        if self.indexer is not None:
            return self.indexer.cost(self.rank + self.rope.rotated, value_bytes)
        return BlockCost(
            attention_width=self.heads * (self.key_size + self.rope.rotated + self.value_size) // 2
        )
