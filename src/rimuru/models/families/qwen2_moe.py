"""Qwen1.5-MoE and Qwen2-MoE, whose experts the later Qwen families keep."""

from dataclasses import replace

from rimuru.blocks.block import Block
from rimuru.blocks.mlp import MlpBlock, mlp_names
from rimuru.blocks.moe import SoftmaxRouting
from rimuru.models import positions, wiring
from rimuru.models.config_values import MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec

QWEN_DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "intermediate_size": 5632,
    "max_position_embeddings": 32_768,
    "decoder_sparse_step": 1,
    "norm_topk_prob": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
DEFAULTS = QWEN_DEFAULTS | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "max_window_layers": 28,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def feed_forwards(config: ConfigValues, shared_expert: bool) -> list[Block]:
    """Each layer's: experts in every `decoder_sparse_step`-th that `mlp_only_layers` does not list."""
    routing = SoftmaxRouting(renormalise=config.switch("norm_topk_prob"))
    moe = wiring.moe(config, "num_experts", "moe_intermediate_size", routing=routing)
    if shared_expert:
        width = config.count("shared_expert_intermediate_size", MAX_WIDTH)
        shared = MlpBlock(width, mlp_names("mlp.shared_expert"))
        moe = replace(moe, shared=shared, shared_gate="mlp.shared_expert_gate.weight")
    plain = config.get("mlp_only_layers") if config.is_set("mlp_only_layers") else []
    if not isinstance(plain, list) or any(type(index) is not int or index < 0 for index in plain):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    step = config.count("decoder_sparse_step", MAX_LAYERS)
    return [
        wiring.mlp(config) if index in plain or (index + 1) % step else moe
        for index in wiring.layer_numbers(config)
    ]


def wire(config: ConfigValues) -> ModelSpec:
    attention = wiring.attention(config, qkv_bias=config.switch("qkv_bias"))
    layers = ((attention, block) for block in feed_forwards(config, shared_expert=True))
    return wiring.decoder(config, layers, windowed=positions.slides(config, lambda limit: limit > 0))
