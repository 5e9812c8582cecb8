"""A model's shapes and behaviour, in the terms that all families share. No tensors."""

import math
from dataclasses import dataclass
from typing import Literal

from rimuru.config import DTYPE_BYTES
from rimuru.quant.formats import PLAIN, SILU, Activation, Format, MatrixLayout, PageLayout

_PROJECTIONS = (".qkv", ".attention_out", ".recurrent_in", ".recurrent_out", ".mlp_gate_up", ".mlp_down")


@dataclass(frozen=True, kw_only=True)
class Yarn:
    factor: float
    original_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float  # multiplies the cosines and sines


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """Layers that keep a state in place of keys and values.

    Mamba2's C, B and x are the query, key and value here, its groups the key heads, and its state size the
    key size. Value head `h` uses key head `h // (value_heads // key_heads)`.
    """

    kind: Literal["gated_delta", "mamba2"]
    layers: tuple[int, ...]  # ascending; every other layer has attention
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int
    conv_bias: bool = False

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        """Queries, then keys, then values."""
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def ssm_bytes(self) -> int:
        """One layer's state, which is float32 whatever the model's dtype."""
        return 4 * self.key_size * self.value_width

    @property
    def conv_values(self) -> int:
        return (self.conv_taps - 1) * self.conv_channels

    def shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        """`recurrent_in` stacks the rows of the conv's channels, the output gate z, the step (a or dt) and,
        for Gated DeltaNet, the write strength b. The last of `conv`'s taps meets the newest token.
        """
        delta = self.kind == "gated_delta"
        shapes: dict[str, tuple[int, ...]] = {
            "recurrent_in": (self.conv_channels + self.value_width + (1 + delta) * self.value_heads, hidden),
            "conv": (self.conv_channels, self.conv_taps),
            "decay_log": (self.value_heads,),
            "step_bias": (self.value_heads,),
            "recurrent_norm": (self.value_size if delta else self.value_width,),
            "recurrent_out": (hidden, self.value_width),
        }
        if self.conv_bias:
            shapes["conv_bias"] = (self.conv_channels,)
        if not delta:
            shapes["skip"] = (self.value_heads,)
        return shapes


@dataclass(frozen=True, kw_only=True)
class WindowSpec:
    """Attention layers that see only the last `tokens` tokens, the newest among them."""

    layers: tuple[int, ...]  # ascending
    tokens: int


def is_float32(name: str) -> bool:
    """Small weights that are held in float32. A norm's is its whole gain: 1 + w in families that add one."""
    return name.endswith(("_norm", ".decay_log", ".step_bias", ".skip", ".sinks"))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    dtype: str  # the checkpoint's own: a key of `DTYPE_BYTES`
    vocab_size: int
    max_positions: int
    tied_head: bool
    hidden_size: int
    num_layers: int
    norm_eps: float

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope_theta: float
    attention_scale: float
    qkv_bias: bool = False
    attention_out_bias: bool = False
    qk_norm: bool = False
    unrotated: int = 0  # RoPE leaves this many values at the end of each head alone; all, if there is no RoPE
    yarn: Yarn | None = None
    attention_gate: bool = False  # the output is multiplied by the sigmoid of further `qkv` rows
    sinks: bool = False  # each head has a logit that joins its softmax's denominator
    window: WindowSpec | None = None
    recurrent: RecurrentSpec | None = None  # never with a `window`

    expert_layers: tuple[int, ...]  # ascending; every other layer has a plain MLP of `dense_width`
    num_experts: int  # in each expert layer
    top_k: int
    expert_width: int
    renormalise: bool  # whether the chosen experts' weights are scaled to sum to one
    router_bias: bool = False
    expert_format: Format = PLAIN
    some_experts_plain: bool = False  # in the files, and so rounded to `expert_format` as they load
    expert_bias: bool = False
    activation: Activation = SILU
    shared_width: int = 0  # of the shared expert; 0 where there is none
    shared_gated: bool = True
    dense_width: int = 0
    # The config lets the projections of attention, recurrent layers and MLPs be stored thus. Only the
    # tensors can say which are, so this bounds their size from below.
    dense_format: Format = PLAIN
    quant_method: str | None = None  # the checkpoint's own scheme, as its config names it

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits

    @property
    def total_experts(self) -> int:
        return len(self.expert_layers) * self.num_experts

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.hidden_size * self.expert_width

    @property
    def attention_layers(self) -> tuple[int, ...]:
        """Those that keep every token's key and value. The others keep a state of a fixed size."""
        stateful = self.recurrent or self.window
        return tuple(index for index in range(self.num_layers) if not (stateful and index in stateful.layers))

    @property
    def kv_values_per_token(self) -> int:
        return len(self.attention_layers) * 2 * self.num_kv_heads * self.head_size

    def page_layout(self, dtype: str) -> PageLayout:
        return PageLayout(
            self.hidden_size, self.expert_width, dtype, self.expert_format, self.expert_bias, self.activation
        )

    def state_bytes(self, dtype: str) -> tuple[int, int]:
        """The two pages of one layer's state: SSM and conv, or a window's keys and values."""
        size = DTYPE_BYTES[dtype]
        if self.recurrent is not None:
            return self.recurrent.ssm_bytes, self.recurrent.conv_values * size
        ring = 0 if self.window is None else self.window.tokens * self.num_kv_heads * self.head_size * size
        return ring, ring

    def dense_bytes(self, dtype: str) -> dict[str, int]:
        """By the names of `dense_shapes`, if all that may be quantised is."""
        return {
            name: MatrixLayout(self.dense_format, shape[0], shape[1], dtype).nbytes
            if name.endswith(_PROJECTIONS)
            else math.prod(shape) * DTYPE_BYTES["float32" if is_float32(name) else dtype]
            for name, shape in self.dense_shapes().items()
        }

    def dense_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight but the routed experts, by the name that the decoder asks for.

        Matrices are [out, in]. `qkv` stacks query, key, value and any gate rows; `mlp_gate_up` has its gate
        rows first. `attention_norm` comes before a recurrent layer too.
        """
        hidden = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"embedding": (self.vocab_size, hidden), "final_norm": (hidden,)}
        if not self.tied_head:
            shapes["head"] = (self.vocab_size, hidden)
        for index in range(self.num_layers):
            layer: dict[str, tuple[int, ...]] = {"attention_norm": (hidden,), "mlp_norm": (hidden,)}
            if self.recurrent is not None and index in self.recurrent.layers:
                layer |= self.recurrent.shapes(hidden)
            else:
                layer |= self._attention_shapes()
            routed = index in self.expert_layers
            if routed:
                layer["router"] = (self.num_experts, hidden)
            if routed and self.router_bias:
                layer["router_bias"] = (self.num_experts,)
            if routed and self.shared_width and self.shared_gated:
                layer["shared_gate"] = (1, hidden)
            if width := self.shared_width if routed else self.dense_width:
                layer["mlp_gate_up"] = (2 * width, hidden)
                layer["mlp_down"] = (hidden, width)
            shapes.update({f"layers.{index}.{name}": shape for name, shape in layer.items()})
        return shapes

    def _attention_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, width = self.hidden_size, self.num_heads * self.head_size
        qkv_rows = (1 + self.attention_gate) * width + 2 * self.num_kv_heads * self.head_size
        shapes: dict[str, tuple[int, ...]] = {"qkv": (qkv_rows, hidden), "attention_out": (hidden, width)}
        if self.qkv_bias:
            shapes["qkv_bias"] = (qkv_rows,)
        if self.attention_out_bias:
            shapes["attention_out_bias"] = (hidden,)
        if self.sinks:
            shapes["sinks"] = (self.num_heads,)
        if self.qk_norm:
            shapes["q_norm"] = shapes["k_norm"] = (self.head_size,)
        return shapes
