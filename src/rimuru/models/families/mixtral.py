"""Mixtral: plain attention, and a few wide experts in every layer."""

from rimuru.blocks.moe import SoftmaxRouting, separate, stacked
from rimuru.models import wiring
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
}
EXPERTS = (
    separate("block_sparse_moe", "w1", "w3", "w2"),
    separate("block_sparse_moe"),  # from llm-compressor
    stacked("mlp"),
)


def wire(config: ConfigValues) -> ModelSpec:
    routing = SoftmaxRouting(renormalise=True, modules=("block_sparse_moe.gate", "mlp.gate"))
    moe = wiring.moe(config, "num_local_experts", "intermediate_size", routing=routing, stored_as=EXPERTS)
    layer = wiring.attention(config), moe
    return wiring.decoder(config, (layer for _ in wiring.layer_numbers(config)), windowed=True)
