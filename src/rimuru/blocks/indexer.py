"""The indexer of sparse attention, which chooses the tokens that each query attends to."""

from dataclasses import dataclass

from rimuru.blocks.caches import Cache, PagedCache, StateCache
from rimuru.blocks.weights import Axis, WeightSpec, gain, pieces, weight


@dataclass(frozen=True, kw_only=True)
class MeanIndexer:
    """It keeps one key for each entry of `entry_tokens` tokens: the mean of theirs. Every rank has it whole.

    A query attends to its `most_chosen` best entries, and to the one that is unfinished.
    """

    heads: int
    size: int
    entry_tokens: int
    most_chosen: int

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
