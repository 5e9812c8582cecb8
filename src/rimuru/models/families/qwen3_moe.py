"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without a shared one."""

from rimuru.models import wiring
from rimuru.models.config_values import ConfigValues
from rimuru.models.families import qwen2_moe, qwen3
from rimuru.models.spec import ModelSpec

DEFAULTS = qwen2_moe.QWEN_DEFAULTS | {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 6144,
}


def wire(config: ConfigValues) -> ModelSpec:
    attention = qwen3.attention(config)
    layers = ((attention, block) for block in qwen2_moe.feed_forwards(config, shared_expert=False))
    return wiring.decoder(config, layers, windowed=config.switch("use_sliding_window"))
