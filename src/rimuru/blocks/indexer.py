"""The indexer of sparse attention, which chooses the tokens that each query attends to."""

from dataclasses import dataclass

from rimuru.blocks.block import BlockCost
from rimuru.blocks.caches import Cache, PagedCache, StateCache
from rimuru.blocks.weights import Axis, WeightSpec, gain, pieces, stored, weight


@dataclass(frozen=True, kw_only=True)
class PooledIndexer:
    """It keeps one key for each entry of `entry_tokens` tokens. Every rank has it whole.

    A query attends to its `most_chosen` best entries, and to the one that is unfinished.
    """

    heads: int
    size: int
    entry_tokens: int
    most_chosen: int

    def cost(self, token_values: int, value_bytes: int) -> BlockCost:
        """Of the attention that it serves, which caches `token_values` for each token."""
        return BlockCost(
            # Scores are one product with an entry, where attention is two with each of its tokens.
            attention_width=self.heads * self.size // (2 * self.entry_tokens),
            state_traffic=self.most_chosen * self.entry_tokens * token_values * value_bytes,
            unread_values=token_values,
        )


@dataclass(frozen=True, kw_only=True)
class MeanIndexer(PooledIndexer):
    """An entry's key is the mean of its tokens'."""

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        module, runs = "self_attn.indexer", [Axis(self.heads, self.size), Axis(self.size)]
        return {
            "index_qk": weight("matrix", *pieces(f"{module}.index_qk_proj.weight", runs, Axis(hidden))),
            "index_q_norm": gain(f"{module}.q_layernorm.weight", self.size),
            "index_k_norm": gain(f"{module}.k_layernorm.weight", self.size),
        }

    def caches(self) -> tuple[Cache, ...]:
        """The keys, and the sum so far of the unfinished entry's."""
        return PagedCache(1, 1, self.size, self.entry_tokens), StateCache("ssm", self.size, "float32")


@dataclass(frozen=True, kw_only=True)
class GatedIndexer(PooledIndexer):
    """Learned gates weigh an entry's tokens, and each query weighs its heads. Nothing is rotated."""

    def weights(self, hidden: int, query_rank: int) -> dict[str, WeightSpec]:
        module, size, residual = "self_attn.indexer", Axis(self.size), Axis(hidden)
        rows = {"wk.weight": size, "index_kpool_compress_gate": size, "weights_proj.weight": Axis(self.heads)}
        query = stored(f"{module}.wq_b.weight", Axis(self.heads, self.size), Axis(query_rank))
        biases = stored(f"{module}.index_kpool_compress_ape", Axis(self.entry_tokens), size)
        return {
            "index_in": weight(
                "matrix", *(stored(f"{module}.{name}", own, residual) for name, own in rows.items())
            ),
            "index_query": weight("matrix", query),
            "index_k_norm": gain(f"{module}.k_norm.weight", self.size),
            "index_k_bias": weight("float32", stored(f"{module}.k_norm.bias", size)),
            "index_gate_biases": weight("float32", biases),
        }

    def caches(self) -> tuple[Cache, ...]:
        """The keys, and the latest tokens' own keys and logits, which an unfinished entry needs."""
        latest = StateCache("ssm", (self.entry_tokens - 1) * 2 * self.size)
        return PagedCache(1, 1, self.size, self.entry_tokens), latest
