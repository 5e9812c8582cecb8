"""A model's shapes and behaviour, in the terms that all families share. No tensors."""

from dataclasses import dataclass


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

    expert_layers: tuple[int, ...]  # ascending; every other layer has a plain MLP of `dense_width`
    num_experts: int  # in each expert layer
    top_k: int
    expert_width: int
    renormalise: bool  # whether the chosen experts' weights are scaled to sum to one
    shared_width: int = 0  # of the sigmoid-gated shared expert; 0 where there is none
    dense_width: int = 0

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits

    @property
    def total_experts(self) -> int:
        return len(self.expert_layers) * self.num_experts

    @property
    def kv_values_per_token(self) -> int:
        return self.num_layers * 2 * self.num_kv_heads * self.head_size

    def dense_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight but the routed experts, by the name that the decoder asks for.

        Matrices are [out, in]. `qkv` stacks query, key and value rows; `mlp_gate_up` has its gate rows first.
        """
        hidden = self.hidden_size
        qkv_rows = (self.num_heads + 2 * self.num_kv_heads) * self.head_size
        shapes: dict[str, tuple[int, ...]] = {"embedding": (self.vocab_size, hidden), "final_norm": (hidden,)}
        if not self.tied_head:
            shapes["head"] = (self.vocab_size, hidden)
        for index in range(self.num_layers):
            layer: dict[str, tuple[int, ...]] = {
                "attention_norm": (hidden,),
                "qkv": (qkv_rows, hidden),
                "attention_out": (hidden, self.num_heads * self.head_size),
                "mlp_norm": (hidden,),
            }
            if self.qkv_bias:
                layer["qkv_bias"] = (qkv_rows,)
            if self.attention_out_bias:
                layer["attention_out_bias"] = (hidden,)
            if self.qk_norm:
                layer["q_norm"] = layer["k_norm"] = (self.head_size,)
            routed = index in self.expert_layers
            if routed:
                layer["router"] = (self.num_experts, hidden)
            if routed and self.shared_width:
                layer["shared_gate"] = (1, hidden)
            if width := self.shared_width if routed else self.dense_width:
                layer["mlp_gate_up"] = (2 * width, hidden)
                layer["mlp_down"] = (hidden, width)
            shapes.update({f"layers.{index}.{name}": shape for name, shape in layer.items()})
        return shapes
