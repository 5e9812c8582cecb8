"""Llama 2 and 3, and the many dense models of their shape."""

from rimuru.models import wiring
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "mlp_bias": False,
}


def wire(config: ConfigValues) -> ModelSpec:
    if config.switch("mlp_bias"):
        raise config.invalid("mlp_bias", "false, since biases in a dense MLP are not supported")
    layer = wiring.attention(config, **wiring.attention_biases(config)), wiring.mlp(config)
    return wiring.decoder(config, (layer for _ in wiring.layer_numbers(config)))
