"""The dense Qwen3: Llama's blocks, with a norm on each head's query and key."""

from rimuru.blocks.attention import AttentionBlock
from rimuru.models import positions, wiring
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "intermediate_size": 22_016,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def attention(config: ConfigValues, rope: positions.Extent = "whole", gated: bool = False) -> AttentionBlock:
    return wiring.attention(config, rope, qk_norm=True, gated=gated, **wiring.attention_biases(config))


def wire(config: ConfigValues) -> ModelSpec:
    layer, numbers = (attention(config), wiring.mlp(config)), wiring.layer_numbers(config)
    windowed = positions.slides(config, lambda limit: limit < len(numbers))
    return wiring.decoder(config, [layer] * len(numbers), windowed)
