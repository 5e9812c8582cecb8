"""GLM-4.5 to 4.7: dense first layers, then experts under a sigmoid router, beside a shared one."""

from dataclasses import replace

from rimuru.blocks.draft_head import DraftHead
from rimuru.blocks.mlp import MlpBlock, mlp_names
from rimuru.blocks.moe import MoEBlock
from rimuru.models import wiring
from rimuru.models.config_values import MAX_LAYERS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import SILU, Activation

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 151_552,
    "hidden_size": 4096,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 10_944,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}


def wire(config: ConfigValues) -> ModelSpec:
    attention = wiring.attention(
        config, rope="part", qkv_bias=config.switch("attention_bias"), qk_norm=config.switch("use_qk_norm")
    )
    layers = [(attention, mlp) for mlp in feed_forwards(config)]
    return wiring.decoder(config, layers, draft_layers=draft_layers(config), draft_head=DraftHead(layers[-1]))


def draft_layers(config: ConfigValues) -> int:
    """Conversions often keep the draft layer's tensors and set its count to 0."""
    return max(config.count("num_nextn_predict_layers", MAX_LAYERS, least=0), 1)


def feed_forwards(config: ConfigValues, activation: Activation = SILU) -> list[MlpBlock | MoEBlock]:
    """By layer."""
    moe = wiring.sigmoid_moe(config, activation=activation)
    if count := config.count("n_shared_experts", MAX_WIDTH // moe.width, least=0):
        moe = replace(moe, shared=MlpBlock(count * moe.width, mlp_names("mlp.shared_experts"), activation))
    if config.is_set("mlp_layer_types"):
        routed = wiring.layer_types(config, ("sparse",), ("dense",), "mlp_layer_types")
    else:
        dense = config.count("first_k_dense_replace", MAX_LAYERS, least=0)
        routed = [index >= dense for index in wiring.layer_numbers(config)]
    return [moe if own else replace(wiring.mlp(config), activation=activation) for own in routed]
