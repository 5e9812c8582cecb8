"""gpt-oss: attention with sinks, of which every other layer slides, and biased, clamped experts."""

from dataclasses import replace

from rimuru.blocks.moe import SoftmaxRouting, stacked
from rimuru.models import positions, wiring
from rimuru.models.config_values import ConfigValues
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import PLAIN, Activation

DEFAULTS = wiring.COMMON_DEFAULTS | {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000.0,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "swiglu_limit": 7.0,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_MXFP4_GROUP = 32


def wire(config: ConfigValues) -> ModelSpec:
    if not any(map(config.is_set, positions.SPELLINGS)):
        config = config.under({"rope_parameters": _YARN})
    if config.is_set("layer_types"):
        sees_all = wiring.layer_types(config, ("full_attention",), ("sliding_attention",))
    else:
        sees_all = [index % 2 == 1 for index in wiring.layer_numbers(config)]
    attention = wiring.attention(config, sinks=True, **wiring.attention_biases(config))
    moe = wiring.moe(
        config,
        "num_local_experts",
        "intermediate_size",
        routing=SoftmaxRouting(renormalise=True, biased=True, modules=("mlp.router",)),
        stored_as=(stacked("mlp")._replace(form="interleaved"),),
        activation=Activation("gpt_oss", config.scale("swiglu_limit")),
        biased=True,
    )
    if moe.formats.down.quantised and moe.width % _MXFP4_GROUP == 0:
        moe = replace(moe, overlap_unit=_MXFP4_GROUP)
    layers = [
        (attention if full else replace(attention, window=positions.window(config)), moe) for full in sees_all
    ]
    return wiring.decoder(config, layers, dense_format=PLAIN)
