"""Grouped-query attention, and the kinds of RoPE."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rimuru.blocks.block import Block, BlockCost
from rimuru.blocks.caches import Cache, PagedCache, StateCache, WindowCache
from rimuru.blocks.indexer import MeanIndexer
from rimuru.blocks.weights import Axis, StoredRows, WeightSpec, gain, pieces, stored, weight


class Yarn(NamedTuple):
    factor: float
    original_positions: int
    attention_factor: float  # multiplies the cosines and sines
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


class Llama3Scaling(NamedTuple):
    """Pairs that turn under `low` times in the original context are slowed by `factor`; over `high`, not."""

    factor: float
    original_positions: int
    low: float
    high: float


class PairFactors(NamedTuple):
    """How much each pair is slowed, which is how GGUF files state Llama 3's scaling."""

    factors: tuple[float, ...]


class Proportional(NamedTuple):
    """The pairs and their frequencies are those of a whole head, but only the first of them turn."""

    head_size: int


Scaling = Yarn | Llama3Scaling | PairFactors | Proportional


class Rope(NamedTuple):
    rotated: int  # values at the start of each head, unless it is `Proportional`
    theta: float
    scaling: Scaling | None = None
    tabled: bool = True  # or the kernel takes the sines itself, where a table would be hundreds of MiB


NO_ROPE = Rope(0, 1.0)


@dataclass(frozen=True, kw_only=True)
class RotaryBlock(Block):
    """Attention of any kind. The model holds a table of angles for each distinct `rope`."""

    part = "attention"

    rope: Rope


@dataclass(frozen=True, kw_only=True)
class AttentionBlock(RotaryBlock):
    rolls_back = True

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # of each head
    value_norm: bool = False  # likewise, but without a gain. It goes with `qk_norm`
    joint_norm: bool = False  # in place of those, one norm spans all query heads, and one all key heads
    keys_as_values: bool = False  # values come from the keys' projection, which is then held twice
    gated: bool = False  # the output is multiplied by the sigmoid of further rows of the query's projection
    sinks: bool = False  # each head has a logit that joins its softmax's denominator
    window: int | None = None  # the tokens that a token sees, itself included
    window_grows: bool = False  # it takes pages as it fills, which pays where it is large
    kv_scales: tuple[str, ...] = ()  # the tensors by which keys, then values, are divided in an FP8 cache
    indexer: MeanIndexer | None = None  # chooses the tokens that are seen. It goes with no window or sinks

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        residual = Axis(hidden)
        heads = Axis(self.heads, self.head_size, "query heads")
        kv_heads = Axis(self.kv_heads, self.head_size, "KV heads", repeats=True)

        def qkv(kind: str, *columns: Axis) -> list[StoredRows]:
            runs, groups = ([heads, heads], self.heads) if self.gated else ([heads], 1)
            query, *gate = pieces(f"self_attn.q_proj.{kind}", runs, *columns, groups=groups)
            letters = "kk" if self.keys_as_values else "kv"
            key, value = (stored(f"self_attn.{letter}_proj.{kind}", kv_heads, *columns) for letter in letters)
            return [query, key, value, *gate]

        own = {
            "qkv": weight("projection", *qkv("weight", residual)),
            "attention_out": weight("projection", stored("self_attn.o_proj.weight", residual, heads)),
        }
        if self.qkv_bias:
            own["qkv_bias"] = weight("values", *qkv("bias"))
        if self.out_bias:
            own["attention_out_bias"] = weight(
                "values", stored("self_attn.o_proj.bias", residual), summed=True
            )
        if self.sinks:
            own["sinks"] = weight("float32", stored("self_attn.sinks", heads._replace(size=1)))
        if self.qk_norm:
            own |= {name: gain(f"self_attn.{name}.weight", self.head_size) for name in ("q_norm", "k_norm")}
        if self.joint_norm:
            gains = stored("self_attn.q_norm.weight", heads), stored("self_attn.k_norm.weight", kv_heads)
            own["joint_norm"] = weight("gain", *gains)
        if self.kv_scales:
            scales = (
                stored(name, kv_heads._replace(size=1))._replace(broadcast=True) for name in self.kv_scales
            )
            own["kv_scales"] = weight("float32", *scales)
        return own | ({} if self.indexer is None else self.indexer.weights(hidden))

    def sliced(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))

    def caches(self) -> tuple[Cache, ...]:
        if self.window is None:
            index = () if self.indexer is None else self.indexer.caches()
            return PagedCache(2, self.kv_heads, self.head_size), *index
        if self.window_grows:
            return (WindowCache(self.window, self.kv_heads * self.head_size),)
        ring = self.window * self.kv_heads * self.head_size
        return StateCache("ssm", ring), StateCache("conv", ring)  # keys, values

    def cost(self, value_bytes: int) -> BlockCost:
        if self.indexer is not None:
            return self.indexer.cost(2 * self.kv_heads * self.head_size, value_bytes)
        if self.window is None:
            return BlockCost(attention_width=self.heads * self.head_size)
        return BlockCost(state_traffic=2 * self.window * self.kv_heads * self.head_size * value_bytes)
