"""Hashed n-gram embeddings that join every residual stream. Their table stays on disk."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from rimuru.blocks.block import Block, BlockCost
from rimuru.blocks.caches import Cache, StateCache
from rimuru.blocks.weights import Axis, WeightSpec, gain, stored, weight

TABLE_MODULE = "ple.ple_embedding.ngram_embedding"


@dataclass(frozen=True, kw_only=True)
class NgramBlock(Block):
    """Each head hashes the latest tokens to a row of its own part of the table. See `Hashing`."""

    part = "streams"
    rolls_back = True

    streams: int
    hidden: int
    multipliers: tuple[int, ...]  # one for each token of the longest n-gram
    sizes: tuple[int, ...]  # each head's rows
    boundary: int
    row_values: int
    table_rows: int  # with any padding
    conv_taps: int

    @property
    def offsets(self) -> tuple[int, ...]:
        return 0, *accumulate(self.sizes[:-1])

    @property
    def dilation(self) -> int:
        return len(self.multipliers)

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        rows, wide = Axis(len(self.sizes) * self.row_values), Axis(self.streams * hidden)
        keys, value = (
            stored("ple.key_proj.weight", wide, rows),
            stored("ple.value_proj.weight", Axis(hidden), rows),
        )
        norms = {
            f"ngram_{name}_norm": gain(f"ple.norm_{name}.weight", wide.length)
            for name in ("key", "query", "conv")
        }
        return norms | {
            "ngram_in": weight("matrix", keys, value),
            "ngram_conv": weight("values", stored("ple.conv1d.weight", wide, Axis(1), Axis(self.conv_taps))),
        }

    def constants(self) -> dict[str, tuple[int, ...]]:
        """What checkpoints store of the hashes, by the tensors' names."""
        return {
            "ple.ple_embedding.layer_multipliers": self.multipliers,
            "ple.ple_embedding.ngram_heads_vocab_sizes": self.sizes,
            "ple.ple_embedding.ngram_heads_offsets": self.offsets,
        }

    def sliced(self, ranks: int) -> Self:
        return self  # every rank has all the streams, and reads the same rows

    def caches(self) -> tuple[Cache, ...]:
        # The latest tokens are 32-bit integers, which take the room of floats.
        return StateCache("ssm", self._conv_values), StateCache("conv", len(self.multipliers) - 1, "float32")

    def cost(self, value_bytes: int) -> BlockCost:
        return BlockCost(state_traffic=2 * self._conv_values * value_bytes)

    @property
    def _conv_values(self) -> int:
        return (self.conv_taps - 1) * self.dilation * self.streams * self.hidden
