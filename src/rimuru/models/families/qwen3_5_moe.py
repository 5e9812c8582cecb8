"""Qwen3.5 and 3.6: Qwen3-Next with experts in every layer, and DeltaNet's projections stored apart."""

from rimuru.models.config_values import ConfigValues
from rimuru.models.families import qwen3_next
from rimuru.models.spec import ModelSpec

DEFAULTS = qwen3_next.DEFAULTS | {
    "vocab_size": 248_320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_FIXED = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}


def require_output_gate(config: ConfigValues) -> None:
    if config.get("attn_output_gate") is False:
        raise config.invalid("attn_output_gate", "true, as in every model of this family")


def wire(config: ConfigValues) -> ModelSpec:
    require_output_gate(config)
    return qwen3_next.wire(config.under(_FIXED), grouped=False)
