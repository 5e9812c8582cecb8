"""Blocks that keep a state in place of keys and values: Gated DeltaNet, KDA and Mamba2."""

from dataclasses import dataclass, replace
from typing import Self

from rimuru.blocks.block import Block, BlockCost
from rimuru.blocks.caches import Cache, StateCache
from rimuru.blocks.weights import Axis, StoredRows, WeightSpec, pieces, stored, weight


@dataclass(frozen=True, kw_only=True)
class RecurrentBlock(Block):
    """Value head `h` uses key head `h // (value_heads // key_heads)`.

    The conv's channels are queries, keys and values, and its last tap meets the newest token. `recurrent_in`
    stacks the rows of those channels, the output gate z, the step and any write strength.
    """

    part = "attention"

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int
    sigmoid_gate: bool = False  # on the output, in place of SiLU

    def sliced(self, ranks: int) -> Self:
        return replace(self, key_heads=max(self.key_heads // ranks, 1), value_heads=self.value_heads // ranks)

    def caches(self) -> tuple[Cache, ...]:
        return StateCache("ssm", self._memory_values, "float32"), StateCache("conv", self._conv_values)

    def cost(self, value_bytes: int) -> BlockCost:
        memory = 4 * self._memory_values
        return BlockCost(state_traffic=2 * (memory + self._conv_values * value_bytes), recurrent_bytes=memory)

    @property
    def _memory_values(self) -> int:
        return self.value_heads * self.value_size * self.key_size

    @property
    def _conv_values(self) -> int:
        keys, values, _ = self._axes
        return (self.conv_taps - 1) * (2 * keys.length + values.length)

    @property
    def _axes(self) -> tuple[Axis, Axis, Axis]:
        """Of keys, of values, and of one number for each value head."""
        values = Axis(self.value_heads, self.value_size, "recurrent value heads")
        keys = Axis(self.key_heads, self.key_size, "recurrent key heads", repeats=True)
        return keys, values, values._replace(size=1)

    def _common(self, module: str, hidden: int) -> dict[str, WeightSpec]:
        _, values, scalars = self._axes
        return {
            "decay_log": weight("float32", stored(f"{module}.A_log", scalars)),
            "step_bias": weight("float32", stored(f"{module}.dt_bias", scalars)),
            "recurrent_out": weight("projection", stored(f"{module}.out_proj.weight", Axis(hidden), values)),
        }


@dataclass(frozen=True, kw_only=True)
class GatedDeltaBlock(RecurrentBlock):
    rolls_back = True

    grouped: bool = False  # its projections are stored as two, with their rows grouped by key head

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        keys, values, scalars = self._axes

        def projection(name: str, *runs: Axis) -> list[StoredRows]:
            groups = self.key_heads if self.grouped else 1
            return pieces(f"linear_attn.in_proj_{name}.weight", [*runs], Axis(hidden), groups=groups)

        if self.grouped:
            b, a = projection("ba", scalars, scalars)
            rows = [*projection("qkvz", keys, keys, values, values), a, b]
        else:
            rows = projection("qkv", keys, keys, values) + projection("z", values)
            rows += projection("a", scalars) + projection("b", scalars)
        conv = pieces("linear_attn.conv1d.weight", [keys, keys, values], Axis(1), Axis(self.conv_taps))
        return self._common("linear_attn", hidden) | {
            "recurrent_in": weight("projection", *rows),
            "conv": weight("values", *conv),
            "recurrent_norm": weight("float32", stored("linear_attn.norm.weight", Axis(self.value_size))),
        }


@dataclass(frozen=True, kw_only=True)
class KimiDeltaBlock(RecurrentBlock):
    """Kimi delta attention (KDA): a delta rule in which each of a key's values has a decay of its own.

    Its output gate and its steps are of a low rank, which is the key size. Keys and values are of one shape.
    """

    rolls_back = True

    decay_floor: float  # of the logarithm of a token's decay
    joined_conv: bool = False  # the conv is stored as one tensor, as transformers holds it, and not as three

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        _, heads, scalars = self._axes
        residual, rank, taps = Axis(hidden), Axis(self.key_size), (Axis(1), Axis(self.conv_taps))

        def own(name: str, *axes: Axis) -> StoredRows:
            return stored(f"self_attn.{name}", *axes)

        def of_decay(name: str, *axes: Axis) -> StoredRows:
            return own(name, *axes)._replace(other_names=(f"self_attn.forget_gate.{name}",))

        rows = [own("g_a_proj.weight", rank, residual), of_decay("f_a_proj.weight", rank, residual)]
        rows += [own(f"{letter}_proj.weight", heads, residual) for letter in "qkv"]
        if self.joined_conv:
            conv = pieces("self_attn.conv1d.weight", [heads] * 3, *taps)
        else:
            conv = [own(f"{letter}_conv1d.weight", heads, *taps) for letter in "qkv"]
        gates = own("g_b_proj.weight", heads, rank), of_decay("f_b_proj.weight", heads, rank)
        return {
            "recurrent_in": weight("projection", *rows, own("b_proj.weight", scalars, residual)),
            "recurrent_gates": weight("values", *gates),
            "conv": weight("values", *conv),
            "decay_log": weight("float32", of_decay("A_log", scalars)),
            "step_bias": weight("float32", of_decay("dt_bias", heads)),
            "recurrent_norm": weight("float32", own("o_norm.weight", Axis(self.value_size))),
            "recurrent_out": weight("projection", own("o_proj.weight", residual, heads)),
        }


@dataclass(frozen=True, kw_only=True)
class Mamba2Block(RecurrentBlock):
    """C, B and x are the query, key and value, its groups the key heads, and its state size the key size."""

    rolls_back = True

    conv_bias: bool

    @property
    def grouped_norm(self) -> bool:
        """Each group's heads have a norm of their own, so ranks take whole groups, or share the only one."""
        return self.key_heads > 1

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        keys, values, scalars = self._axes

        def conv(kind: str, *columns: Axis) -> WeightSpec:
            x, b, c = pieces(f"mamba.conv1d.{kind}", [values, keys, keys], *columns)
            return weight("values", c, b, x)

        z, x, b, c, dt = pieces("mamba.in_proj.weight", [values, values, keys, keys, scalars], Axis(hidden))
        groups = Axis(self.key_heads, values.length // self.key_heads, "Mamba2 groups")
        own = self._common("mamba", hidden) | {
            "recurrent_in": weight("projection", c, b, x, z, dt),
            "conv": conv("weight", Axis(1), Axis(self.conv_taps)),
            "recurrent_norm": weight(
                "float32", stored("mamba.norm.weight", groups if self.grouped_norm else values)
            ),
            "skip": weight("float32", stored("mamba.D", scalars)),
        }
        return own | ({"conv_bias": conv("bias")} if self.conv_bias else {})
